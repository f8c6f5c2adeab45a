"""MedMNIST's npz files (Yang et al., 2023). Organ{A,C,S}MNIST form an organ × view grid."""

import runpy
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.download import download, md5
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache, stamps
from medlib.errors import InputError

ORGANS_NAME = "Organ{A,C,S}MNIST"
ORGAN_VIEWS = {"organamnist": "axial", "organcmnist": "coronal", "organsmnist": "sagittal"}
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


def read_file(path: Path, cache: PixelCache) -> Manifest:
    """One 2D set with one label an image, from a file with its published name."""
    flag, _, size = path.stem.partition("_")
    info = catalogue().get(flag, {})
    if f"url_{size}".rstrip("_") not in info or "3d" in flag or "multi-label" in info["task"]:
        raise InputError(f"data: {path.name} is not named as a 2D MedMNIST set with single labels.")
    return read_medmnist(info["python_class"], {flag: ""}, path.parent, cache, int(size or 28))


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
    pixels = cache.of_arrays(stamps(paths), len(rows), images)
    return Manifest.of(f"Files laid out as {name}" if notes else name, rows, pixels, tuple(notes))


def _labels(path: Path, names: dict[str, str]) -> pd.DataFrame:
    rows = pd.concat(
        pd.DataFrame({"number": _array(path, f"{prefix}_labels").ravel(), "split": split})
        for prefix, split in SPLITS.items()
    )
    rows["label"] = rows.number.astype(str).map(names)
    if rows.label.isna().any():
        raise InputError(f"{path} has labels that MedMNIST does not define.")
    return rows


def _array(path: Path, name: str) -> np.ndarray:
    try:
        with np.load(path) as arrays:
            return arrays[name]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or is no MedMNIST file ({error}).") from None
