"""UCSD's COVID-CT (Yang et al., 2020), which Med-VTAB calls COVID-C."""

import itertools
from pathlib import Path

import pandas as pd

from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.table import SPLIT_NAMES, column, read_cells
from medlib.errors import InputError, plural


def holds_covid_ct(folder: Path) -> bool:
    return (folder / "Data-split").is_dir() and (folder / "Images-processed").is_dir()


def read_covid_ct(folder: Path, cache: PixelCache) -> Manifest:
    try:
        patients = _patients(folder)
        rows = pd.DataFrame(
            {
                "path": folder / "Images-processed" / f"CT_{label}" / name,
                "label": label,
                "split": SPLIT_NAMES[split],
                # Some names in the metadata lack their extension.
                "patient": patients[label].get(name) or patients[label].get(Path(name).stem, ""),
            }
            for label, split in itertools.product(patients, ("train", "val", "test"))
            for name in _names(folder / "Data-split" / label / f"{split}CT_{label}.txt")
        )
    except FileNotFoundError as error:
        raise InputError(f"COVID-CT needs {error.filename}, which is missing.") from None
    if zipped := [
        p for p in folder.glob("Images-processed/*.zip") if not p.with_suffix("").is_dir()
    ]:
        raise InputError(f"Unzip {zipped[0]} where it is.")
    unknown = (rows.patient == "").sum()
    notes = (f"With no patient in the metadata: {plural(unknown, 'image')}.",) if unknown else ()
    return Manifest.of("COVID-C", rows, cache.of_files(rows.path.tolist()), notes)


def _names(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())))


def _patients(folder: Path) -> dict[str, dict[str, str]]:
    """For each label, the patient of each file name."""
    sheet, listed = folder / "COVID-CT-MetaInfo.xlsx", folder / "NonCOVID-CT-MetaInfo.csv"
    tables = {
        "COVID": (pd.read_excel(sheet, dtype=str).fillna(""), "File name", sheet),
        "NonCOVID": (read_cells(listed, "image name"), "image name", listed),
    }
    return {
        label: {
            name.strip(): f"{label} {patient.strip()}"
            for name, patient in zip(
                column(table, header, path), column(table, "patient id", path), strict=True
            )
            if patient
        }
        for label, (table, header, path) in tables.items()
    }
