"""The one data model: a validated table of images."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.pixels import Pixels
from medlib.errors import InputError

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class Manifest:
    """Rows are sorted by content, so neither file names nor a table's order reach a result.

    `rows` has `label` and `domain` (categorical), `patient` and `split` (blank when unknown),
    `position` (in the array at `pixels`) and the two halves of a pixel digest. `notes` tell the
    reader what was left out or made up.
    """

    name: str
    rows: pd.DataFrame
    pixels: Path
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, name: str, rows: pd.DataFrame, pixels: Pixels, notes: tuple[str, ...] = ()
    ) -> "Manifest":
        """`rows` has `label` and `domain`, maybe `patient` and `split`, in `pixels`' order."""
        rows = rows.reindex(columns=["label", "domain", "patient", "split"], fill_value="").assign(
            position=np.arange(len(rows)),
            digest=pixels.digests[:, 0],
            digest_rest=pixels.digests[:, 1],
        )
        return cls(name, rows, pixels.path, notes).regrouped(rows.label, rows.domain)

    def regrouped(self, labels: pd.Series, domains: pd.Series) -> "Manifest":
        """The same images under other labels and domains."""
        rows = self.rows.assign(
            label=pd.Categorical(labels.astype(str)), domain=pd.Categorical(domains.astype(str))
        )
        if rows.label.nunique() < 2:
            found = f"one class only, {rows.label.iloc[0]!r}" if len(rows) else "no images"
            raise InputError(f"{self.name} has {found}. A classifier needs two classes or more.")
        order = ["digest", "label", "domain", "split", "patient"]
        return replace(self, rows=rows.sort_values(order, ignore_index=True))

    def with_rows(self, rows: pd.DataFrame, *notes: str) -> "Manifest":
        """Some of the rows, or the rows with other splits, and the notes that say so."""
        return replace(self, rows=rows.reset_index(drop=True), notes=self.notes + notes)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.rows.label.cat.categories)

    @cached_property
    def domains(self) -> tuple[str, ...]:
        return tuple(self.rows.domain.cat.categories)

    @property
    def shape(self) -> tuple[int, int]:
        """The grid: classes by domains. Its cells are numbered row by row."""
        return len(self.classes), len(self.domains)

    @cached_property
    def targets(self) -> np.ndarray:
        return self.rows.label.cat.codes.to_numpy(np.int64)

    @cached_property
    def cells(self) -> np.ndarray:
        return self.targets * len(self.domains) + self.rows.domain.cat.codes.to_numpy(np.int64)

    def cell_names(self, cell: int) -> tuple[str, str]:
        label, domain = divmod(cell, len(self.domains))
        return self.classes[label], self.domains[domain]

    @cached_property
    def split_rows(self) -> dict[str, np.ndarray]:
        return {split: np.flatnonzero(self.rows.split == split) for split in SPLITS}

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """Each split's images (classes, domains)."""
        return {
            split: np.bincount(self.cells[rows], minlength=np.prod(self.shape)).reshape(self.shape)
            for split, rows in self.split_rows.items()
        }

    @cached_property
    def units(self) -> np.ndarray:
        """A number for each row that is shared by a patient's images, else by identical ones."""
        named = (self.rows.patient != "").to_numpy()
        units = self.rows.digest.to_numpy(copy=True)
        units[named] = pd.util.hash_array(self.rows.patient[named].to_numpy(object))
        return units
