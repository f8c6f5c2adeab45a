"""Med-VTAB's datasets as their publishers ship them, each declared in `datasets.toml`."""

import tomllib
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from medlib.data.assembly import manifest_of_files
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers.catalogue import readers
from medlib.data.readers.folders import subfolders
from medlib.errors import InputError


@dataclass(frozen=True)
class Dataset:
    """Its folder matches all `markers`, the first with `header` in it, or any `or_markers`.

    `reader` names a function in `readers`, which takes `options`. Files are looked for under
    `images`. The rest is its card, on which `works` are keys of the bibliography.
    """

    name: str
    markers: list[str]
    reader: str
    modality: str
    organ: str
    paper_images: int
    source: str
    link: str
    works: list[str]
    licence: str
    tree: str
    task: str
    patient: str
    checked: str
    paper_error: str = ""
    header: str = ""
    or_markers: list[str] = field(default_factory=list)
    images: str = ""
    window: str | None = None
    multi_label: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def is_in(self, folder: Path) -> bool:
        if any(next(folder.glob(marker), None) for marker in self.or_markers):
            return True
        if not all(next(folder.glob(marker), None) for marker in self.markers):
            return False
        return not self.header or any(
            self.header in _start(p) for p in folder.glob(self.markers[0])
        )

    def rows(self, root: Path) -> pd.DataFrame:
        """From the label files alone, where it has any: `image` names a file still to be found."""
        try:
            return getattr(readers, self.reader)(root, **self.options).reset_index(drop=True)
        except (FileNotFoundError, InputError) as error:
            cause = f"{error.filename} is missing." if isinstance(error, OSError) else error
            raise InputError(f"{cause} {self.name} is expected as:\n{self.tree}") from None

    def read(self, root: Path, cache: PixelCache) -> Manifest:
        rows = self.rows(root)
        if rows.empty:
            raise InputError(f"{root} has no image. {self.name} is expected as:\n{self.tree}")
        if "image" in rows:
            rows["path"] = readers.locate(rows.image, root, self.images)
        chosen = cache.preprocessing
        cache = replace(cache, preprocessing=replace(chosen, window=chosen.window or self.window))
        manifest = manifest_of_files(self.name, root, rows, cache)
        return replace(manifest, multi_label=self.multi_label, modality=self.modality)


@cache
def datasets() -> dict[str, Dataset]:
    declared = tomllib.loads((files(__name__) / "datasets.toml").read_text(encoding="utf-8"))
    return {name: Dataset(name, **facts) for name, facts in declared.items()}


def recognise(folder: Path) -> tuple[Dataset, Path] | None:
    """The dataset in a folder, or the only one that an archive unpacked a few levels below."""
    places = [folder]
    for _ in range(4):
        found = [(d, place) for place in places for d in datasets().values() if d.is_in(place)]
        if found:
            return found[0] if len(found) == 1 else None
        # A folder of patients is no wrapper, and would be slow to search.
        below = (subfolders(place) for place in places)
        places = [inner for group in below if len(group) <= 4 for inner in group]
    return None


def _start(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(400)
