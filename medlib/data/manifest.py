"""The one data model: a validated table of images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from medlib.data.groups import joined
from medlib.data.ids import scramble
from medlib.data.pixels import Pixels
from medlib.errors import InputError, plural, suggest
from medlib.examples import first_slices

SPLITS = ("train", "validation", "test")
# Several labels are joined by one sign, and an uncertain one starts with the other.
LABEL_SEPARATOR, UNCERTAIN = "|", "?"
# Starts a patient that is only a hash. A short ID can be guessed from one, so it is never shown.
UNNAMED = "unnamed "
BLANK_DOMAIN = "(blank)"
UNUSED = ["path", "line", "why"]


class Facts(TypedDict):
    """What results keep of a dataset. `counts` are each split's images (labels, domains)."""

    images: int
    labels: Sequence[str]
    domains: Sequence[str]
    generated: bool
    notes: Sequence[str]
    counts: dict[str, list]


@dataclass(frozen=True, eq=False)
class Manifest:
    """Rows are sorted by content, so neither file names nor a table's order reach a result.

    `rows` has `label` and `domain` (categorical); `patient`, `split`, `path` and a slice's `view`
    (blank when unknown); `position` among those at `pixels`; the two halves of a pixel digest; a
    `volume` number, 0 for a plain image; a `group` number for its patient or lesion, 0 if none is
    known; a `twin` number that copies share; and the `line` that listed it, with the path as it was
    `written` there if that differs. `unused` has the `path`, `line` and `why` of every input that
    has no row. `notes` tell the reader what was left out or made up.

    Each label is a class of its own, unless `merged_classes` names a class for each, or
    `multi_label` says that a label joins any number of classes.
    """

    name: str
    rows: pd.DataFrame
    source: Pixels
    notes: tuple[str, ...] = ()
    merged_classes: tuple[str, ...] = ()
    multi_label: bool = False
    modality: str = ""
    generated: bool = False
    root: Path = Path()
    unreadable: dict[str, str] = field(default_factory=dict)
    unused: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=UNUSED))
    # A table's columns of IDs as groupings, by `line`.
    ids: pd.DataFrame = field(default_factory=pd.DataFrame)
    neighbours: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))

    def facts(self) -> Facts:
        counts = self.counts
        if self.multi_label:  # by class, since there may be as many sets of labels as images
            domains = np.eye(len(self.domains), dtype=np.float32)[self.rows.domain.cat.codes]
            present = self.targets == 1
            counts = {
                k: (present[at].T @ domains[at]).astype(int) for k, at in self.split_rows.items()
            }
        return {
            "images": len(self.rows),
            "labels": self.classes if self.multi_label else self.labels,
            "domains": self.domains,
            "generated": self.generated,
            "notes": self.notes,
            "counts": {split: cells.tolist() for split, cells in counts.items()},
        }

    def of_several_classes(self) -> Manifest:
        if len(np.unique(self.targets, axis=0)) < 2:
            found = f"one class only, {self.labels[0]!r}" if self.labels else "no images"
            raise InputError(f"{self.name} has {found}. A classifier needs two classes or more.")
        return self

    @property
    def pixels(self) -> Path:
        return self.source.path

    def by_view(self) -> Manifest:
        """With each slice's view as its domain. A volume is then scored once in each view."""
        rows = self.rows
        per_view = rows.volume + rows.view.cat.codes.astype(np.uint64)
        return self.with_rows(in_order(rows.assign(domain=rows.view, volume=per_view)))

    def scored(self, rows: np.ndarray) -> np.ndarray:
        """Those of some ascending rows that count in a score: one for each volume."""
        return rows if self.volumes is None else rows[first_slices(self.volumes[rows])]

    @cached_property
    def volumes(self) -> np.ndarray | None:
        """Each row's volume, with a plain image as one of its own. None if there are no slices."""
        volume = self.rows.volume.to_numpy()
        own = np.arange(len(volume), dtype=np.uint64)
        # One file may be listed twice, in two cells or two splits.
        places = self.cells * 4 + pd.Index(SPLITS).get_indexer(self.rows.split) + 1
        return np.where(volume, volume ^ scramble(places), own) if volume.any() else None

    def narrowed(self, labels: Sequence[str], domains: Sequence[str]) -> Manifest:
        """Only these labels and domains. Where none are listed, all stay."""
        if not labels and not domains:
            return self
        for chosen, valid in (labels, self.labels), (domains, self.domains):
            if unknown := [name for name in chosen if name not in valid]:
                raise InputError(f"{self.name} has no {unknown[0]!r}. {suggest(unknown[0], valid)}")
        rows = self.rows
        kept = rows.label.isin(labels or self.labels) & rows.domain.isin(domains or self.domains)
        note = f"Left out: {plural((~kept).sum(), 'image')} of other classes or domains."
        manifest = self.without(~kept, "of another class or domain", note)
        return manifest.with_rows(in_order(manifest.rows))

    def without(self, dropped: pd.Series, why: str | np.ndarray, *notes: str) -> Manifest:
        """`why` is one reason, or one for each row that is dropped."""
        manifest = self.accounting_for(self.rows[dropped], why, *notes)
        return manifest.with_rows(self.rows[~dropped])

    def accounting_for(self, inputs: pd.DataFrame, why: ArrayLike, *notes: str) -> Manifest:
        """Note inputs that have no row. They have a `path`, and may have a `line`."""
        unused = inputs.assign(path=as_written(inputs), why=why).reindex(columns=UNUSED)
        parts = [part for part in (self.unused, unused) if len(part)] or [self.unused]
        return replace(self, unused=pd.concat(parts), notes=self.notes + notes)

    def under(self, folder: Path) -> Manifest:
        """With its paths as seen from above the folder that they are in."""
        prefix = f"{folder.as_posix()}/" if folder.parts else ""
        return replace(
            self,
            root=Path(*self.root.parts[: len(self.root.parts) - len(folder.parts)]),
            rows=self.rows.assign(path=prefix + self.rows.path),
            unused=self.unused.assign(path=prefix + self.unused.path.astype(str)),
            unreadable={prefix + name: why for name, why in self.unreadable.items()},
        )

    def with_rows(self, rows: pd.DataFrame, *notes: str) -> Manifest:
        """Some of the rows, or the rows with other splits, and the notes that say so."""
        return replace(self, rows=rows.reset_index(drop=True), notes=self.notes + notes)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.rows.label.cat.categories)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        if self.multi_label:
            names = LABEL_SEPARATOR.join(self.labels).split(LABEL_SEPARATOR)
            return tuple(sorted({name.removeprefix(UNCERTAIN) for name in names} - {""}))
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
                [(name in parts) - (UNCERTAIN + name in parts) for name in self.classes]
                for parts in (set(label.split(LABEL_SEPARATOR)) for label in self.labels)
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
        # A slice is scored together with the rest of its volume.
        return scramble(
            digests ^ (names[self.rows.label.cat.codes] + self.rows.volume.to_numpy())[:, None]
        )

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
        return {split: self.count(rows) for split, rows in self.split_rows.items()}

    def count(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells[rows], minlength=np.prod(self.shape)).reshape(self.shape)

    @cached_property
    def units(self) -> np.ndarray:
        """A number for each row that all of a group's images share, and all their copies."""
        groups, twins = self.rows.group.to_numpy(), scramble(self.rows.twin.to_numpy())
        # Two patients with a blank slice each are still two.
        return joined(groups, twins * ~(self.rows.blank.to_numpy() & (groups > 0)))


def as_written(rows: pd.DataFrame) -> pd.Series:
    """Each path as the user gave it."""
    return rows.written.mask(rows.written == "", rows.path) if "written" in rows else rows.path


def in_order(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype({"label": str, "domain": str}).astype(
        {"label": "category", "domain": "category"}
    )
    order = ["digest", "label", "domain", "split", "patient"]
    # Sorting by text is slow, and only identical images need it.
    return rows.sort_values(
        order if rows.digest.duplicated().any() else "digest", ignore_index=True
    )
