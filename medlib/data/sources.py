"""Tell from a path which reader it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from medlib.data import covid_ct, folders, imageclef, malaria, medmnist, mnist, polymnist
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.table import Columns, read_table
from medlib.errors import InputError, listing

TABLE_NAME = "labels.csv"


@dataclass(frozen=True)
class Source:
    """What the user gave as `data`, and the options of the readers that it may need.

    `labels` and `domains` choose a part of the dataset. `advice` follows the message when there
    is no dataset at `path`.
    """

    path: Path | None
    columns: Columns
    backgrounds: Sequence[Path] | None = None
    labels: imageclef.Concepts | None = None
    domains: imageclef.Concepts | None = None
    advice: str = "Give a CSV table with the columns path, label and domain."


def open_dataset(
    source: Source, cache: PixelCache, default: Callable[[PixelCache], Manifest]
) -> Manifest:
    """`default` is the study's own dataset, and is used only when there is no path."""
    path = source.path
    if path and not path.exists():
        raise InputError(f"data: there is no file or folder {path}.\n{source.advice}")
    if path and (path / TABLE_NAME).is_file():
        path = path / TABLE_NAME
    if path and source.columns.for_grid and path.match("organ[acs]mnist*.npz"):
        path = path.parent
    if source.columns != Columns() and not (path and path.is_file()):
        raise InputError("label_column, domain_column and patient_column need a table as data.")
    if source.backgrounds and path and not mnist.holds_mnist(path):
        raise InputError("backgrounds need MNIST's IDX files as data, or no data.")
    if path and imageclef.releases(path):
        return imageclef.read_imageclef(path, source.labels, source.domains, cache)
    manifest = _read(path, source, cache) if path else default(cache)
    return manifest.narrowed(list(source.labels or ()), list(source.domains or ()))


def _read(path: Path, source: Source, cache: PixelCache) -> Manifest:
    if path.is_file():
        if path.suffix == ".npz":
            return medmnist.read_file(path, cache)
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".zip"):
            raise InputError(f"data: {path.name} is not a CSV table.\n{source.advice}")
        return read_table(path, source.columns, cache)
    if medmnist.holds_organs(path):
        return medmnist.read_organs(path, cache)
    if mnist.holds_mnist(path):
        return polymnist.from_mnist(path, source.backgrounds, cache)
    if root := polymnist.release_root(path):
        return polymnist.read_release(root, cache)
    if root := malaria.malaria_root(path):
        return malaria.read_malaria(root, cache)
    if covid_ct.holds_covid_ct(path):
        return covid_ct.read_covid_ct(path, cache)
    if tables := sorted(table.name for table in path.glob("*.csv")):
        raise InputError(
            f"data: {path} holds {listing(tables)}. Give the table of images as data or, to take "
            f"subfolders as classes, move the tables out.\n{source.advice}"
        )
    if manifest := folders.read_class_folders(path, cache):
        return manifest
    raise InputError(
        f"data: {path} holds no {TABLE_NAME}, no class folders and no dataset that medlib knows.\n"
        + source.advice
    )
