"""The one data model: a validated table of images."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from medlib.data.pixels import INDEX, VIEW_NAMES, PixelCache, Pixels
from medlib.data.volumes import DEFAULT_SLICES, evenly
from medlib.errors import InputError, plural, suggest
from medlib.spec import Preprocessing, first_slices

SPLITS = ("train", "validation", "test")
# Several labels are joined by one sign, and an uncertain one starts with the other.
LABEL_SEPARATOR, UNCERTAIN = "|", "?"
FEWEST_DICOM_IDS = 5
# Starts a patient that is only a hash. A short ID can be guessed from one, so it is never shown.
UNNAMED = "unnamed "


@dataclass(frozen=True, eq=False)
class Manifest:
    """Rows are sorted by content, so neither file names nor a table's order reach a result.

    `rows` has `label` and `domain` (categorical); `patient`, `split`, `path` and a slice's `view`
    (blank when unknown); `position` in the array at `pixels`; the two halves of a pixel digest; a
    `volume` number, 0 for a plain image; and a `twin` number that copies share. `notes` tell the
    reader what was left out or made up.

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
    unreadable: dict[str, str] = field(default_factory=dict)
    neighbours: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))

    @classmethod
    def of(
        cls, name: str, rows: pd.DataFrame, pixels: Pixels, notes: Sequence[str] = ()
    ) -> "Manifest":
        """`rows` has a row for each of `pixels`' sources. Only `label` is required."""
        index, given = pixels.index, rows.iloc[pixels.index["source"]].reset_index(drop=True)
        rows = given.reindex(columns=["label", "domain", "patient", "split", "path"], fill_value="")
        rows = rows.assign(
            position=np.arange(len(rows)),
            digest=index["digest"][:, 0],
            digest_rest=index["digest"][:, 1],
            twin=index["digest"][:, 0],
            blank=False,
            view=pd.Categorical.from_codes(index["view"], VIEW_NAMES),
            volume=index["volume"],
        )
        if "volume" in given:
            rows["volume"] = rows.digest.groupby(given.volume).transform("sum")
        # An anonymiser that gives everyone one ID has named nobody, but may have kept the studies.
        kinds = [k for k in ("patient", "study") if len(np.unique(index[k])) >= FEWEST_DICOM_IDS]
        if kinds and (blank := rows.patient == "").any():
            coded = _coded(kinds[0], index[kinds[0]])
            known = rows.patient.mask(blank | (coded == "")).groupby(coded).transform("first")
            rows["patient"] = rows.patient.mask(blank, known.fillna(coded))
            notes = [*notes, f"Where no patient is given, DICOM's {kinds[0]} IDs group the images."]
        if rows.volume.any():
            rows["patient"] = rows.patient.mask(rows.patient == "", _coded("volume", rows.volume))
            count = plural(rows.volume[rows.volume > 0].nunique(), "volume")
            notes = [*notes, f"Slices come from {count}, each split and scored as a whole."]
        return cls(name, _in_order(rows), pixels, tuple(notes))

    @classmethod
    def of_files(
        cls, name: str, root: Path, rows: pd.DataFrame, cache: PixelCache, notes: Sequence[str] = ()
    ) -> "Manifest":
        """`rows.path` is absolute or under `root`. `origin` may say where it was listed, `box` what
        to crop, and `volume` which ready-made slices belong together, in order.
        """
        if "volume" in rows:
            count, slices = (
                cache.preprocessing.slices or DEFAULT_SLICES,
                rows.groupby("volume").indices,
            )
            rows = rows.iloc[np.concatenate([at[evenly(len(at), count)] for at in slices.values()])]
        paths = rows.path.tolist()
        pixels = cache.of_files(
            [p if os.path.isabs(p) else f"{root}{os.sep}{p}" for p in paths],  # noqa: PTH117
            rows.origin.tolist() if "origin" in rows else paths,
            rows.box.tolist() if "box" in rows else None,
        )
        manifest = cls.of(name, rows, pixels, notes)
        patients = manifest.rows.patient
        lone_volumes = patients[patients.str.startswith(f"{UNNAMED}volume")].nunique()
        unknown = {"image": (patients == "").sum(), "volume": lone_volumes}
        counts = " and ".join(plural(count, kind) for kind, count in unknown.items() if count)
        note = f"With no known patient, so each counted as its own: {counts}."
        return replace(
            manifest,
            notes=manifest.notes + (note,) * bool(counts),
            unreadable={paths[source]: why for source, why in pixels.problems.items()},
        )

    @classmethod
    def of_counts(
        cls, name: str, labels: Sequence[str], domains: Sequence[str], counts: dict[str, list]
    ) -> "Manifest":
        """With no images behind it: only how many each split has (labels, domains)."""
        cells = pd.MultiIndex.from_product(
            [counts, labels, domains], names=["split", "label", "domain"]
        )
        rows = cells.repeat(np.ravel(list(counts.values()))).to_frame(index=False)
        index = np.zeros(len(rows), INDEX)
        index["source"] = range(len(rows))
        manifest = cls.of(name, rows, Pixels(Path(), index, Preprocessing(), {}))
        kinds = {"label": pd.CategoricalDtype(labels), "domain": pd.CategoricalDtype(domains)}
        return manifest.with_rows(manifest.rows.astype(kinds))

    @property
    def pixels(self) -> Path:
        return self.source.path

    def by_view(self) -> "Manifest":
        """With each slice's view as its domain. A volume is then scored once in each view."""
        rows = self.rows
        per_view = rows.volume + rows.view.cat.codes.astype(np.uint64)
        return self.with_rows(_in_order(rows.assign(domain=rows.view, volume=per_view)))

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
        return self.with_rows(_in_order(rows[kept]), note)

    def with_rows(self, rows: pd.DataFrame, *notes: str) -> "Manifest":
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
        return {
            split: np.bincount(self.cells[rows], minlength=np.prod(self.shape)).reshape(self.shape)
            for split, rows in self.split_rows.items()
        }

    @cached_property
    def units(self) -> np.ndarray:
        """A number for each row that is shared by a patient's images, else by an image's copies."""
        named = (self.rows.patient != "").to_numpy()
        units = self.rows.twin.to_numpy(copy=True)
        units[named] = pd.util.hash_array(self.rows.patient[named].to_numpy(object))
        return units


def scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: a fixed one-to-one mixing of uint64."""
    numbers = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)


def _coded(kind: str, numbers: Iterable[int]) -> pd.Series:
    return pd.Series(
        [f"{UNNAMED}{kind} {number:016x}" if number else "" for number in numbers], dtype=str
    )


def _in_order(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype({"label": str, "domain": str}).astype(
        {"label": "category", "domain": "category"}
    )
    order = ["digest", "label", "domain", "split", "patient"]
    # Sorting by text is slow, and only identical images need it.
    return rows.sort_values(
        order if rows.digest.duplicated().any() else "digest", ignore_index=True
    )
