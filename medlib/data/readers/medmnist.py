"""MedMNIST's npz files (Yang et al., 2023). Organ{A,C,S}MNIST form an organ × view grid."""

import re
import runpy
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.assembly import manifest_of
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache, stamps
from medlib.data.readers.download import download, md5
from medlib.data.readers.table import joined_flags
from medlib.errors import InputError

ORGANS_NAME = "Organ{A,C,S}MNIST"
ORGAN_VIEWS = {"organamnist": "axial", "organcmnist": "coronal", "organsmnist": "sagittal"}
X_RAY_SETS = "chestmnist", "pneumoniamnist"
SIZES = (28, 64, 128, 224)
SPLITS = {"train": "train", "val": "validation", "test": "test"}
# The 28 px files before MedMNIST 2.2.4 removed blank images: the ones that the paper used.
EARLIER_MD5S = {
    "organamnist.npz": "866b832ed4eeba67bfb9edee1d5544e6",
    "organcmnist.npz": "0afa5834fb105f7705a7d93372119a21",
    "organsmnist.npz": "e5c39f1af030238290b9557d9503af9d",
}


@cache
def catalogue() -> dict[str, dict]:
    """The `medmnist` package's addresses, checksums and labels. Importing it would import torch."""
    package = find_spec("medmnist")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("info.py")))["INFO"]


def holds_organs(folder: Path) -> bool:
    return any(folder.glob("organ[acs]mnist*.npz"))


def read_organs(folder: Path | None, cache: PixelCache) -> Manifest:
    return read_medmnist(ORGANS_NAME, ORGAN_VIEWS, folder, cache)


def flat_sets() -> dict[str, dict]:
    """The twelve 2D sets."""
    return {flag: info for flag, info in catalogue().items() if "3d" not in flag}


def flag_of(path: Path) -> str | None:
    """The 2D set that a path names, as a bare name or as one of its published files."""
    found = re.fullmatch(r"([a-z]+mnist)(?:(?:_64|_128|_224)?\.npz)?", path.name.lower())
    return found[1] if found and found[1] in flat_sets() else None


def read_set(path: Path, cache: PixelCache) -> Manifest:
    """One set as a task: from its file, or downloaded where `path` is only its name."""
    flag, is_file = flag_of(path) or "", path.suffix == ".npz"
    size = int(path.stem.partition("_")[2] or 28) if is_file else 0
    info, folder = catalogue()[flag], path.parent if is_file else None
    return replace(
        read_medmnist(info["python_class"], {flag: ""}, folder, cache, size),
        multi_label="multi-label" in info["task"],
        modality="X-ray" if flag in X_RAY_SETS else "",
    )


def read_medmnist(
    name: str, domains: dict[str, str], folder: Path | None, cache: PixelCache, size: int = 0
) -> Manifest:
    """`domains` maps each MedMNIST set to its domain. Without a folder the files are downloaded."""
    # The paper's 32 px input is the 28 px release, enlarged.
    wanted = cache.preprocessing.image_size
    size = size or (28 if wanted <= 32 else next((s for s in SIZES if s >= wanted), SIZES[-1]))
    suffix = "" if size == 28 else f"_{size}"
    paths, tables, notes = [], [], []
    for flag, domain in domains.items():
        info, filename = catalogue()[flag], f"{flag}{suffix}.npz"
        url, md5s = info[f"url{suffix}"], [info[f"MD5{suffix}"], EARLIER_MD5S.get(filename, "")]
        path = folder / filename if folder else download(url, filename, md5s, cache.store)
        if not path.is_file():
            raise InputError(f"{path} is missing. Download it from {url}")
        if folder and md5(path) not in md5s:
            notes.append(f"{filename} matches the checksum of no MedMNIST release.")
        paths.append(path)
        tables.append(_labels(path, info["label"]).assign(domain=domain))

    def images() -> Iterator[np.ndarray]:
        for path in paths:
            for split in SPLITS:
                yield from _array(path, f"{split}_images")

    rows = pd.concat(tables, ignore_index=True)
    pixels = cache.of_arrays(stamps(paths), images)
    return manifest_of(f"Files laid out as {name}" if notes else name, rows, pixels, tuple(notes))


def _labels(path: Path, names: dict[str, str]) -> pd.DataFrame:
    parts = []
    for prefix, split in SPLITS.items():
        numbers = _array(path, f"{prefix}_labels")
        if numbers.ndim == 2 and numbers.shape[1] == len(names):
            flags = pd.DataFrame(numbers, columns=list(names.values())).astype(str)
            labels = joined_flags(flags, list(flags), path)
        else:
            labels = pd.Series(numbers.ravel()).astype(str).map(names)
        if labels.isna().any():
            raise InputError(f"{path} has labels that MedMNIST does not define.")
        places = f"{path.stem}/{prefix}/" + labels.index.astype(str)
        parts.append(pd.DataFrame({"label": labels, "split": split, "path": places}))
    return pd.concat(parts)


def _array(path: Path, name: str) -> np.ndarray:
    try:
        with np.load(path) as arrays:
            return arrays[name]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or is no MedMNIST file ({error}).") from None
