"""NLM's malaria cells (Rajaraman et al., 2018), which Med-VTAB calls LHNCBC."""

from pathlib import Path

import pandas as pd

from medlib.data.folders import images_under
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.errors import InputError, listing

CLASSES = "Parasitized", "Uninfected"


def malaria_root(folder: Path) -> Path | None:
    places = folder, folder / "cell_images"
    return next((root for root in places if any(root.glob(f"{CLASSES[0]}/C*_cell_*"))), None)


def read_malaria(root: Path, cache: PixelCache) -> Manifest:
    """Kaggle's copy nests a second whole copy, so only the two top folders are read."""
    rows = pd.DataFrame(
        [
            (path, label)
            for label in CLASSES
            for path in images_under(root / label, recursive=False)
        ],
        columns=["path", "label"],
    )
    # The case number alone: one patient has two longer prefixes, from two microscopes.
    names = pd.Series([path.name for path in rows.path])
    rows["patient"] = names.str.extract(r"^(C\d+)")[0]
    if unnamed := names[rows.patient.isna()].tolist():
        raise InputError(f"These names start with no patient, such as C33: {listing(unnamed)}.")
    return Manifest.of("LHNCBC", rows, cache.of_files(rows.path.tolist()))
