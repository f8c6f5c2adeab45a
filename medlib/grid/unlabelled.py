"""Where a grid's unlabelled images come from: the user's table, or labels that are hidden."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from medlib.data.assembly import has_dicom_groups
from medlib.data.audit import shared_images
from medlib.data.ids import scramble
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers.sources import table_in
from medlib.data.readers.table import Columns, read_table
from medlib.data.selection import Shuffle, Unlabelled, percent_of
from medlib.errors import InputError, listing, plural, suggest
from medlib.validation.seen import hashes_of, seen_rows

UNLABELLED_FRACTION = 0.3


class Supply(Protocol):
    def labelled(self, seed: int) -> np.ndarray | None:
        """Which of the manifest's rows keep their labels. None is all of them."""

    def unlabelled(self, seed: int, cell: int | None, percent: float) -> Unlabelled:
        """With, if it can be arranged, only `percent` of one cell's images among them."""


class Hidden:
    """Each seed hides the labels of another share of the training patients."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self._shuffle = manifest, cache(self._of_hidden)

    def labelled(self, seed: int) -> np.ndarray:
        places = scramble(self.manifest.units ^ scramble(np.array([seed]))) / 2**64
        return (places >= UNLABELLED_FRACTION) | (self.manifest.rows.split != "train").to_numpy()

    def unlabelled(self, seed: int, cell: int | None, percent: float) -> Unlabelled:
        shuffle = self._shuffle(seed)
        quota = shuffle.counts.copy()
        if cell is not None:
            quota.flat[cell] = percent_of(quota.flat[cell], percent)
        return Unlabelled(self.manifest, shuffle.take(quota).indices(), self.manifest.domains)

    def _of_hidden(self, seed: int) -> Shuffle:
        return Shuffle(self.manifest, "train", seed, ~self.labelled(seed))


@dataclass(frozen=True)
class Given:
    rows: Unlabelled

    @classmethod
    def read(
        cls, place: Path | pd.DataFrame, columns: Columns, cache: PixelCache, labelled: Manifest
    ) -> Given:
        """Less the images that could leak into a score, or that are of no labelled domain."""
        if isinstance(place, Path) and not (place := table_in(place) or place).is_file():
            raise InputError(f"unlabelled: {place} is no table of images and their domains.")
        found = read_table(place, replace(columns, with_labels=False, with_splits=False), cache)
        found = found.by_view() if found.domains == ("",) else found
        found = _without_leaks(_in_known_domains(found, labelled), labelled)
        if not len(found.rows):
            raise InputError(f"unlabelled: no image is left. {' '.join(found.notes)}")
        return cls(Unlabelled(found, np.arange(len(found.rows)), labelled.domains))

    def labelled(self, seed: int) -> None:
        return None

    def unlabelled(self, seed: int, cell: int | None, percent: float) -> Unlabelled:
        return self.rows


def _in_known_domains(found: Manifest, labelled: Manifest) -> Manifest:
    others = [name for name in found.domains if name not in labelled.domains]
    spelt = {name.casefold() for name in labelled.domains}
    for name in others:
        if name.casefold() in spelt or len(others) == len(found.domains):
            hint = suggest(name, labelled.domains)
            raise InputError(f"unlabelled: the data has no domain {name!r}. {hint}")
    if not (is_other := found.rows.domain.isin(others)).any():
        return found
    note = f"Left out: {plural(is_other.sum(), 'image')} of {listing(others)}, with no labels."
    return found.without(is_other, "of a domain with no labelled image", note)


def _without_leaks(found: Manifest, labelled: Manifest) -> Manifest:
    """A training image that is listed again is left out too: it is not unlabelled."""
    scored = np.flatnonzero(labelled.rows.split != "train")
    shares_patient = seen_rows(found, hashes_of(labelled, scored)).seen_patient.to_numpy()
    headers = found.ids.columns.intersection(labelled.ids.columns)
    for header in headers:
        theirs = labelled.ids[header][labelled.rows.line[scored]].to_numpy()
        own = found.ids[header][found.rows.line].to_numpy()
        shares_patient = shares_patient | np.isin(own, theirs[theirs > 0])
    if labelled.ids.columns.size and not (headers.size or has_dicom_groups(found)):
        unknown = "It has none of the labelled table's ID columns, so a test patient may be in it."
        found = found.with_rows(found.rows, unknown)
    is_twin = found.rows.index.isin(shared_images(labelled, found)[1].index)
    if found.volumes is not None:
        is_twin = np.isin(found.volumes, found.volumes[is_twin])
    if not (is_leak := shares_patient | is_twin).any():
        return found
    note = (
        f"Left out: {plural(is_twin.sum(), 'image')} with a twin in the labelled data, and "
        f"{(is_leak & ~is_twin).sum():,} of a patient in its validation or test split."
    )
    return found.without(pd.Series(is_leak), "leak", note)
