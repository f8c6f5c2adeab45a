"""Datasets that keep each class in a folder of its own."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.assembly import manifest_of_files
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers.decode import files_under, is_shown
from medlib.data.readers.kinds import is_dicom, is_image
from medlib.data.readers.table import SPLIT_NAMES
from medlib.errors import InputError, listing, plural
from medlib.ledger import LOCK, own_files

NOT_AN_IMAGE = "not a kind of file that medlib reads"


def images_under(folder: Path, recursive: bool = True) -> list[str]:
    """In order of name, without what is not an image. A subfolder of DICOM files is one series."""
    if not recursive:
        files = {p for p in folder.glob("*") if is_shown(p.name) and p.is_file()}
        return list(filter(is_image, map(str, sorted(files - own_files(folder)))))
    found: dict[str, bool] = {}
    for path in filter(is_image, files_under(folder)):
        parent = path.rpartition(os.sep)[0]
        is_series = parent != str(folder) and is_dicom(path)
        source = parent if is_series else path
        if source not in found and _pictures_a_patient(path):
            found[source] = is_series
    # A series folder is read with everything under it.
    series = {path for path, is_series in found.items() if is_series}
    return [p for p in found if not series or series.isdisjoint(map(str, Path(p).parents))]


def _pictures_a_patient(path: str) -> bool:
    """A DICOM file may be a dose, a mask or a report."""
    if not is_dicom(path):
        return True
    from medlib.data.readers.dicom import is_other_object  # pydicom is slow to import

    return not is_other_object(path)


def subfolders(folder: Path) -> list[Path]:
    """Without those that hold only medlib's own results."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        found = sorted(Path(entry) for entry in entries if entry.is_dir() and is_shown(entry.name))
    own = own_files(folder)
    return [inner for inner in found if not _holds_only_results(inner, own)]


def _holds_only_results(folder: Path, own: set[Path]) -> bool:
    own, is_empty = own | own_files(folder), not (folder / LOCK).exists()
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if is_shown(entry.name)):
            is_folder, is_empty = entry.is_dir(follow_symlinks=False), False
            if not (_holds_only_results(Path(entry), own) if is_folder else Path(entry) in own):
                return False
    return not is_empty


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
    if rows.label.str.casefold().isin(list(SPLIT_NAMES)).all() and not cache.tolerant:
        raise InputError(f"{root} has split folders with no class folders in them. Give a table.")
    if empty := {label.name for place in places for label in subfolders(place)} - set(rows.label):
        notes.append(f"Left out, with no image: {listing(sorted(empty))}.")
    others = pd.Series(unread_files(root, [f"{root}{os.sep}{p}" for p in rows.path]), dtype=str)
    is_loose = others.map(lambda path: is_image(path) and _pictures_a_patient(path)).astype(bool)
    if kinds := [Path(p).suffix or "no suffix" for p in others[~is_loose] if not p.endswith(".db")]:
        named = listing(sorted(set(kinds)))
        notes.append(f"Left out: {plural(len(kinds), 'file')} that medlib does not read ({named}).")
    manifest = manifest_of_files(folder.resolve().name, root, rows, cache, notes)
    unread = others.str.removeprefix(f"{root}{os.sep}").to_frame("path")
    reasons = np.where(is_loose, "in no class folder", NOT_AN_IMAGE)
    return manifest.accounting_for(unread, reasons).under(root.relative_to(folder))


def unread_files(folder: Path, sources: Iterable[str]) -> list[str]:
    """The files under a folder that neither are one of these sources nor lie in one."""
    read = set(sources)
    return [
        path
        for path in files_under(folder)
        if path not in read and read.isdisjoint(map(str, Path(path).parents))
    ]


def _places(root: Path) -> list[tuple[str, Path]]:
    """The folders that hold class folders, each with its split."""
    tops = subfolders(root)
    if not any(map(_split, tops)):
        return [("", root)]
    if others := [top.name for top in tops if not _split(top) and images_under(top)]:
        raise InputError(f"{root} has split folders beside {listing(others)}. Move those away.")
    return [(split, top) for top in tops if (split := _split(top))]


def _split(folder: Path) -> str | None:
    """`train`, `Testing` or `val_set`, if it has folders in it. Otherwise it is a class."""
    words = re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", folder.name).casefold())
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 and subfolders(folder) else None
