"""Datasets that keep each class in a folder of its own."""

import os
from pathlib import Path

import pandas as pd
from PIL import Image

from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.table import SPLIT_NAMES
from medlib.errors import InputError, listing, plural

BRAIN_TUMOR_CLASSES = {"glioma", "meningioma", "notumor", "pituitary"}
NO_PATIENTS = "Folders name no patients, so each image counts as its own patient."


def images_under(folder: Path, recursive: bool = True) -> list[Path]:
    """In order of name, without hidden files and what is not an image, such as `Thumbs.db`."""
    suffixes = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    paths: list[Path] = []
    for place, folders, files in os.walk(folder):
        folders[:] = sorted(filter(_shown, folders)) if recursive else []
        found = (Path(place, name) for name in sorted(filter(_shown, files)))
        paths += [path for path in found if path.suffix.lower() in suffixes]
    return paths


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _shown(path.name))


def read_class_folders(folder: Path, cache: PixelCache) -> Manifest | None:
    """`CLASS/image` or `SPLIT/CLASS/image`, maybe inside more folders. None if it is neither."""
    root = folder
    while len(tops := subfolders(root)) == 1 and _split(tops[0]) is None and subfolders(tops[0]):
        root = tops[0]
    if any(map(_split, tops)) and (others := [top.name for top in tops if not _split(top)]):
        raise InputError(f"{root} has split folders beside {listing(others)}. Move those away.")
    places = [(_split(top) or "", top) for top in tops] if any(map(_split, tops)) else [("", root)]
    rows = pd.DataFrame(
        [
            (path, label.name, split)
            for split, place in places
            for label in subfolders(place)
            for path in images_under(label)
        ],
        columns=["path", "label", "split"],
    )
    if rows.empty:
        return None
    spellings = rows.label.drop_duplicates()
    if (twins := spellings.str.casefold().duplicated(keep=False)).any():
        names = listing(sorted(spellings[twins]))
        raise InputError(f"{root} has the class folders {names}. Spell each class alike.")
    notes = [NO_PATIENTS]
    if loose := sum(len(images_under(place, recursive=False)) for _, place in places):
        notes.append(f"Left out: {plural(loose, 'image')} in no class folder.")
    if empty := [c.name for _, p in places for c in subfolders(p) if c.name not in set(rows.label)]:
        notes.append(f"Left out, with no image that Pillow reads: {listing(sorted(set(empty)))}.")
    is_brain_tumor = set(rows.label) == BRAIN_TUMOR_CLASSES and (root / "Testing").is_dir()
    name = "Brain-Tumor" if is_brain_tumor else folder.resolve().name
    return Manifest.of(name, rows, cache.of_files(rows.path.tolist()), tuple(notes))


def _split(folder: Path) -> str | None:
    return SPLIT_NAMES.get(folder.name.strip().casefold())


def _shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))
