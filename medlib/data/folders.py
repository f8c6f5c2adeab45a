"""Datasets that keep each class in a folder of its own."""

import os
from pathlib import Path

import pandas as pd

from medlib.data.decode import files_under, is_dicom, is_image, is_shown
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.table import SPLIT_NAMES
from medlib.errors import InputError, listing, plural


def images_under(folder: Path, recursive: bool = True) -> list[str]:
    """In order of name, without what is not an image. A subfolder of DICOM files is one series."""
    if not recursive:
        files = sorted(p for p in folder.glob("*") if is_shown(p.name) and p.is_file())
        return list(filter(is_image, map(str, files)))
    found: dict[str, None] = {}
    for path in filter(is_image, files_under(folder)):
        parent = path.rpartition(os.sep)[0]
        found[parent if parent != str(folder) and is_dicom(path) else path] = None
    return list(found)


def subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and is_shown(entry.name))


def class_rows(root: Path, recursive: bool = True) -> pd.DataFrame:
    """`path`, `label` and `split` of `CLASS/image` or `SPLIT/CLASS/image`."""
    rows = pd.DataFrame(
        [
            (path.removeprefix(f"{root}{os.sep}"), label.name, split)
            for split, place in _places(root)
            for label in subfolders(place)
            for path in images_under(label, recursive)
        ],
        columns=["path", "label", "split"],
        dtype=str,
    )
    names = rows.label.drop_duplicates()
    if (alike := names.str.casefold().duplicated(keep=False)).any():
        raise InputError(
            f"{root} has the class folders {listing(sorted(names[alike]))}. Spell each class alike."
        )
    return rows


def read_class_folders(folder: Path, cache: PixelCache) -> Manifest | None:
    """They may be inside more folders. None if there are none."""
    root = folder
    while len(tops := subfolders(root)) == 1 and _split(tops[0]) is None and subfolders(tops[0]):
        root = tops[0]
    rows, notes = class_rows(root), []
    places = [place for _, place in _places(root)]
    loose = [path for place in places for path in images_under(place, recursive=False)]
    if rows.empty and loose and cache.tolerant:
        rows = pd.DataFrame({"path": [os.path.relpath(p, root) for p in loose], "label": "(none)"})
    elif loose:
        notes.append(f"Left out: {plural(len(loose), 'image')} in no class folder.")
    if rows.empty:
        return None
    if empty := {label.name for place in places for label in subfolders(place)} - set(rows.label):
        notes.append(f"Left out, with no image: {listing(sorted(empty))}.")
    if root != folder:
        rows["path"] = f"{root.relative_to(folder)}/" + rows.path
    return Manifest.of_files(folder.resolve().name, folder, rows, cache, notes)


def _places(root: Path) -> list[tuple[str, Path]]:
    """The folders that hold class folders, each with its split."""
    tops = subfolders(root)
    if not any(map(_split, tops)):
        return [("", root)]
    if others := [top.name for top in tops if not _split(top) and images_under(top)]:
        raise InputError(f"{root} has split folders beside {listing(others)}. Move those away.")
    return [(split, top) for top in tops if (split := _split(top))]


def _split(folder: Path) -> str | None:
    return SPLIT_NAMES.get(folder.name.strip().casefold())
