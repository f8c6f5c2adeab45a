"""Tell from a path which reader it needs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from medlib.data.audit import with_twins
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers import catalogue, folders, imageclef, medmnist, mnist, polymnist
from medlib.data.readers.group_columns import NO_COLUMN
from medlib.data.readers.kinds import TABLE_SUFFIXES
from medlib.data.readers.table import Columns, read_table
from medlib.errors import InputError, listing
from medlib.ledger import own_files
from medlib.recipe import Preprocessing
from medlib.store import Store


@dataclass(frozen=True)
class Source:
    """What the user gave as `data`, and the options of the readers that it may need.

    `labels` and `domains` choose a part of the dataset. `advice` follows the message when there
    is no dataset at `path`.
    """

    path: Path | pd.DataFrame | None
    columns: Columns
    backgrounds: Sequence[Path] | None = None
    labels: imageclef.Concepts | None = None
    domains: imageclef.Concepts | None = None
    advice: str = "Give a table with the columns path and label, and for a grid study, domain."


def open_dataset(
    source: Source, cache: PixelCache, default: Callable[[PixelCache], Manifest]
) -> Manifest:
    """`default` is the study's own dataset, and is used only when there is no path."""
    if source.path is None:
        _refuse_columns(source)
    manifest = default(cache) if source.path is None else _open(source, cache)
    if source.columns.for_grid and manifest.domains == ("",):
        manifest = manifest.by_view()
    if not (isinstance(source.path, Path) and imageclef.releases(source.path)):
        manifest = manifest.narrowed(list(source.labels or ()), list(source.domains or ()))
    # A generator knows where each image came from, so any twin across splits is a look-alike.
    return manifest if manifest.generated else with_twins(manifest)


def open_for_audit(path: Path, columns: Columns, store: Path) -> Manifest:
    """Any number of classes will do, and unreadable files are listed rather than refused."""
    cache = PixelCache(Store(store.expanduser()), Preprocessing(64), tolerant=True)
    return with_twins(_open(Source(path.expanduser().absolute(), columns), cache))


def datasets_in(folder: Path) -> tuple[list[Path], list[str]]:
    """For a folder of datasets: those that medlib knows, and the names of its other folders."""
    if (
        not folder.is_dir()
        or table_in(folder)
        or any(d.is_in(folder) for d in catalogue.datasets().values())
    ):
        return [], []
    known = [inner for inner in folders.subfolders(folder) if catalogue.recognise(inner)]
    files = sorted([*folder.glob("*mnist*.npz"), *folder.glob("*/*mnist*.npz")])
    known += {medmnist.flag_of(path): path for path in files if medmnist.flag_of(path)}.values()
    used = {path.relative_to(folder).parts[0] for path in known}
    return known, [inner.name for inner in folders.subfolders(folder) if inner.name not in used]


def _open(source: Source, cache: PixelCache) -> Manifest:
    if not isinstance(source.path, Path):
        return read_table(source.path, source.columns, cache)
    path = table_in(source.path) or source.path
    if source.backgrounds and not mnist.holds_mnist(path):
        raise InputError("backgrounds need MNIST's IDX files as data, or no data.")
    if path.is_file() and path.suffix.lower() not in (".npz", ".xls", ".ods", ".zip"):
        return read_table(path, source.columns, cache)
    if path.exists() or medmnist.flag_of(path):
        _refuse_columns(source)
        if manifest := _read_published(path, source, cache):
            return manifest
    if not path.exists():
        problem = f"there is no file or folder {path}"
    elif path.is_file():
        problem = f"{path.name} is neither a CSV, TSV or xlsx table nor a 2D MedMNIST set"
    elif tables := [table.name for table in _tables(path)]:
        problem = (
            f"{path} holds {listing(tables)}. Give the table of images as data or, to take "
            "subfolders as classes, move the tables out"
        )
    elif len(known := datasets_in(path)[0]) > 1:
        problem = f"{path} holds several datasets: {listing([p.name for p in known])}. Name one"
    elif manifest := folders.read_class_folders(path, cache):
        return manifest
    else:
        problem = f"{path} holds no labels.csv, no class folders and no dataset that medlib knows"
    raise InputError(f"data: {problem}.\n{source.advice}")


def _read_published(path: Path, source: Source, cache: PixelCache) -> Manifest | None:
    if source.columns.for_grid and path.match("organ[acs]mnist*.npz"):
        path = path.parent
    if not path.is_dir():
        return medmnist.read_set(path, cache) if medmnist.flag_of(path) else None
    if imageclef.releases(path):
        return imageclef.read_imageclef(path, source.labels, source.domains, cache)
    if medmnist.holds_organs(path):
        return medmnist.read_organs(path, cache)
    if mnist.holds_mnist(path):
        return polymnist.from_mnist(path, source.backgrounds, cache)
    if root := polymnist.release_root(path):
        return polymnist.read_release(root, cache)
    if found := catalogue.recognise(path):
        return found[0].read(found[1], cache).under(found[1].relative_to(path))
    return None


def _tables(folder: Path) -> list[Path]:
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208
    found = (
        n for n in names if n.lower().endswith(TABLE_SUFFIXES) and not n.startswith((".", "~"))
    )
    return sorted({folder / name for name in found} - own_files(folder))


def table_in(folder: Path) -> Path | None:
    tables = [table for table in _tables(folder) if table.stem.casefold() == "labels"]
    if len(tables) > 1:
        raise InputError(f"data: {folder} holds {listing([t.name for t in tables])}. Name one.")
    return tables[0] if tables else None


def _refuse_columns(source: Source) -> None:
    if source.columns not in (Columns(), Columns(patient=NO_COLUMN)):
        raise InputError(
            "path_column, label_column, domain_column and patient_column need a table as data."
        )
