"""The one data model: a validated table of images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.pixels import Pixels
from medlib.errors import InputError, plural, suggest

SPLITS = ("train", "validation", "test")
LABEL_SEPARATOR = "|"


@dataclass(frozen=True, eq=False)
class Manifest:
    """Rows are sorted by content, so neither file names nor a table's order reach a result.

    `rows` has `label` and `domain` (categorical); `patient`, `split` and `path` (blank when
    unknown); `position` in the array at `pixels`; and the two halves of a pixel digest. `notes`
    tell the reader what was left out or made up.

    Each label is a class of its own, unless `merged_classes` names a class for each, or
    `multi_label` says that a label joins any number of classes.
    """

    name: str
    rows: pd.DataFrame
    pixels: Path
    notes: tuple[str, ...] = ()
    merged_classes: tuple[str, ...] = ()
    multi_label: bool = False

    @classmethod
    def of(
        cls, name: str, rows: pd.DataFrame, pixels: Pixels, notes: tuple[str, ...] = ()
    ) -> "Manifest":
        """`rows` is in `pixels`' order. Only `label` is required."""
        rows = rows.reindex(
            columns=["label", "domain", "patient", "split", "path"], fill_value=""
        ).assign(
            path=lambda rows: rows.path.astype(str),
            position=np.arange(len(rows)),
            digest=pixels.digests[:, 0],
            digest_rest=pixels.digests[:, 1],
        )
        return cls(name, _in_order(name, rows), pixels.path, notes)

    def narrowed(self, labels: Sequence[str], domains: Sequence[str]) -> "Manifest":
        """Only these labels and domains. Where none are listed, all stay."""
        if not labels and not domains:
            return self
        for chosen, valid in (labels, self.labels), (domains, self.domains):
            if unknown := [name for name in chosen if name not in valid]:
                raise InputError(f"{self.name} has no {unknown[0]!r}. {suggest(unknown[0], valid)}")
        rows = self.rows
        kept = rows.label.isin(labels or self.labels) & rows.domain.isin(domains or self.domains)
        note = f"Left out: {plural((~kept).sum(), 'image')} of other classes or domains."
        return self.with_rows(_in_order(self.name, rows[kept]), note)

    def with_rows(self, rows: pd.DataFrame, *notes: str) -> "Manifest":
        """Some of the rows, or the rows with other splits, and the notes that say so."""
        return replace(self, rows=rows.reset_index(drop=True), notes=self.notes + notes)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.rows.label.cat.categories)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        if self.multi_label:
            return tuple(
                sorted(set(LABEL_SEPARATOR.join(self.labels).split(LABEL_SEPARATOR)) - {""})
            )
        return tuple(sorted(set(self.merged_classes or self.labels)))

    @cached_property
    def domains(self) -> tuple[str, ...]:
        return tuple(self.rows.domain.cat.categories)

    @property
    def shape(self) -> tuple[int, int]:
        """The grid: labels by domains. Its cells are numbered row by row."""
        return len(self.labels), len(self.domains)

    @cached_property
    def targets(self) -> np.ndarray:
        if self.multi_label:
            of_label = [
                np.isin(self.classes, label.split(LABEL_SEPARATOR)) for label in self.labels
            ]
            return np.array(of_label, np.int8)[self.rows.label.cat.codes]
        numbers = [self.classes.index(name) for name in self.merged_classes or self.labels]
        return np.array(numbers)[self.rows.label.cat.codes]

    @cached_property
    def hashes(self) -> np.ndarray:
        """uint64 (rows, 2) of each row's pixels and target. A set of rows hashes to their sum."""
        names = pd.util.hash_array(np.array(self.merged_classes or self.labels, object))
        # One label among several possible is another target than the same label alone.
        names = scramble(names) if self.multi_label else names
        digests = self.rows[["digest", "digest_rest"]].to_numpy()
        return scramble(digests ^ names[self.rows.label.cat.codes, None])

    @cached_property
    def cells(self) -> np.ndarray:
        codes = self.rows.label.cat.codes, self.rows.domain.cat.codes
        return np.ravel_multi_index(codes, self.shape)

    def cell_names(self, cell: int) -> tuple[str, str]:
        label, domain = divmod(cell, len(self.domains))
        return self.labels[label], self.domains[domain]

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


def scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: a fixed one-to-one mixing of uint64."""
    numbers = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)


def _in_order(name: str, rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype({"label": str, "domain": str})
    if rows.label.nunique() < 2:
        found = f"one class only, {rows.label.iloc[0]!r}" if len(rows) else "no images"
        raise InputError(f"{name} has {found}. A classifier needs two classes or more.")
    rows = rows.astype({"label": "category", "domain": "category"})
    return rows.sort_values(["digest", "label", "domain", "split", "patient"], ignore_index=True)
