"""Med-VTAB's experiment: fixed rows, and a model for each line of a table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from medlib.data.manifest import SPLITS, Manifest
from medlib.data.selection import Listed, Shuffle
from medlib.examples import Selection
from medlib.spec import Candidates, Run


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    manifest: Manifest
    metric: str

    def selection(self, train: np.ndarray, validation: np.ndarray, test: np.ndarray) -> Selection:
        splits = (Listed(self.manifest, np.sort(rows)) for rows in (train, validation, test))
        return Selection(self.manifest.classes, *splits)

    def scaled(self, most: dict[str, int | None], seed: int) -> Selection:
        """The task's own splits, each cut to about `most[split]` images.

        A seed draws its own training and validation images, so that an interval over seeds covers
        that draw. All seeds share the test images.
        """
        seeds = {"train": seed, "validation": seed, "test": 0}
        return self.selection(*(thinned(self.manifest, s, most[s], seeds[s]) for s in SPLITS))


@dataclass(frozen=True, eq=False)
class Entry:
    """One model at one point of a study, named by `columns`, with its runs for each seed.

    `scored` are the manifest's rows that it is scored on: its runs' test rows, or some of them.
    """

    task: Task
    columns: dict[str, object]
    runs: dict[int, Candidates]
    scored: np.ndarray

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))[0]

    @property
    def method(self) -> str:
        return str(self.columns["method"])

    def named(self, method: str) -> Entry:
        entry = replace(self, columns=self.columns | {"method": method})
        return entry.with_runs(lambda run: replace(run, description=f"{entry}, seed {run.seed}"))

    def with_runs(self, change: Callable[[Run], Run]) -> Entry:
        return replace(self, runs={s: tuple(map(change, runs)) for s, runs in self.runs.items()})

    def with_recipe(self, **changes: Any) -> Entry:
        return self.with_runs(lambda run: replace(run, recipe=replace(run.recipe, **changes)))

    def __str__(self) -> str:
        return ", ".join([self.task.name, *(f"{k} {value}" for k, value in self.columns.items())])


def thinned(
    manifest: Manifest, split: str, most: int | None, seed: int, rare_first: bool = False
) -> np.ndarray:
    """About `most` rows, in each cell's proportion, or cutting only the commonest labels."""
    rows = manifest.split_rows[split]
    if most is None or len(rows) <= most:
        return rows
    if manifest.volumes is not None and split != "train":
        # A score needs whole volumes, so choose among their first slices.
        firsts = manifest.scored(rows)
        one_each = manifest.with_rows(manifest.rows.loc[firsts].assign(volume=np.uint64(0)))
        volumes = max(2, most * len(firsts) // len(rows))
        chosen = firsts[thinned(one_each, split, volumes, seed, rare_first)]
        return rows[np.isin(manifest.volumes[rows], manifest.volumes[chosen])]
    counts = manifest.counts[split]
    ends = counts.cumsum() * most / counts.sum()
    if rare_first:
        sizes = counts.sum(axis=1, keepdims=True)
        caps = np.append(0, np.sort(sizes.ravel()))
        cap = np.interp(most, np.minimum(sizes, caps).sum(axis=0), caps)
        ends = np.cumsum(counts * np.minimum(sizes, cap) / sizes.clip(min=1))
    quota = np.diff(ends.round(), prepend=0).reshape(counts.shape)
    if not manifest.multi_label:
        # A rare class keeps one image.
        quota[np.arange(len(quota)), counts.argmax(axis=1)] += quota.sum(axis=1) == 0
    return Shuffle(manifest, split, seed).take(quota).indices()
