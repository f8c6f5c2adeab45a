"""Tell from a path which reader it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from medlib.data import medmnist
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.table import Columns, read_table
from medlib.errors import InputError

TABLE_NAME = "labels.csv"


@dataclass(frozen=True)
class Source:
    """What the user gave as `data`, and the options of the readers that it may need."""

    path: Path | None
    columns: Columns


def open_dataset(
    source: Source, cache: PixelCache, default: Callable[[PixelCache], Manifest]
) -> Manifest:
    """`default` is the study's own dataset, and is used only when there is no path."""
    path = source.path
    if path and not path.exists():
        raise InputError(f"data: there is no file or folder {path.absolute()}.")
    if path and (path / TABLE_NAME).is_file():
        path = path / TABLE_NAME
    if path and path.suffix == ".npz" and path.name.startswith(tuple(medmnist.ORGAN_VIEWS)):
        path = path.parent
    if path and path.is_file():
        if path.suffix.lower() in (".npz", ".xlsx", ".xls", ".ods", ".zip"):
            raise InputError(f"data: {path.name} is not a CSV table with labels and domains.")
        return read_table(path, source.columns, cache)
    if source.columns != Columns():
        raise InputError("label_column, domain_column and patient_column need a table as data.")
    if path is None:
        return default(cache)
    if medmnist.holds_organs(path):
        return medmnist.read_organs(path, cache)
    raise InputError(
        f"data: {path} holds neither a {TABLE_NAME} nor Organ{{A,C,S}}MNIST's npz files. "
        "Give a CSV table with the columns path, label and domain."
    )
