"""Per-cell quotas cut from one seeded shuffle.

Smaller quotas nest inside larger ones, and a specialist sees the pooled model's own images. An
image's place in the shuffle comes from its pixels, so changing it moves no other.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from medlib.data.ids import scramble
from medlib.data.manifest import Manifest
from medlib.examples import Examples


class Shuffle:
    """One split's rows, cell after cell, each cell in a seeded random order.

    `among` says of each of the manifest's rows whether it may be taken.
    """

    def __init__(
        self, manifest: Manifest, split: str, seed: int, among: np.ndarray | None = None
    ) -> None:
        self.manifest, rows = manifest, manifest.split_rows[split]
        rows = rows if among is None else rows[among[rows]]
        self.counts = manifest.count(rows)
        self.starts = self.counts.cumsum() - self.counts.ravel()
        places = scramble(manifest.rows.digest.to_numpy()[rows] ^ scramble(np.array([seed])))
        self.order = rows[np.lexsort((places, manifest.cells[rows]))]
        # With running sums, the digest of a quota costs one subtraction for each cell.
        running = manifest.hashes[self.order].cumsum(axis=0)
        self.running_hash = np.vstack([np.zeros((1, 2), np.uint64), running])

    def take(self, quota: np.ndarray) -> Quota:
        """At most `quota[label, domain]` rows of each cell."""
        return Quota(self, np.minimum(quota, self.counts).astype(np.int32).ravel())


@dataclass(frozen=True, eq=False)
class Quota:
    """The first `counts[cell]` rows of each cell of a shuffle."""

    shuffle: Shuffle
    counts: np.ndarray

    @cached_property
    def digest(self) -> str:
        running, starts = self.shuffle.running_hash, self.shuffle.starts
        return _summed(running[starts + self.counts] - running[starts])

    def __len__(self) -> int:
        return int(self.counts.sum())

    def indices(self) -> np.ndarray:
        order, starts = self.shuffle.order, self.shuffle.starts
        parts = [order[at : at + count] for at, count in zip(starts, self.counts, strict=True)]
        return np.sort(np.concatenate(parts))

    def examples(self) -> Examples:
        return Listed(self.shuffle.manifest, self.indices()).examples()


@dataclass(frozen=True, eq=False)
class Listed:
    """Rows by their ascending numbers."""

    manifest: Manifest
    rows: np.ndarray

    @cached_property
    def digest(self) -> str:
        return _summed(self.manifest.hashes[self.rows])

    def __len__(self) -> int:
        return len(self.rows)

    def indices(self) -> np.ndarray:
        return self.rows

    def examples(self) -> Examples:
        manifest, rows = self.manifest, self.rows
        positions = manifest.rows.position.to_numpy()[rows]
        volumes = None if manifest.volumes is None else manifest.volumes[rows]
        targets, domains = manifest.targets[rows], manifest.cells[rows] % len(manifest.domains)
        views = None if volumes is None else tuple(sorted(set(manifest.rows.view[rows]) - {""}))
        contents, units = manifest.rows.digest.to_numpy()[rows], manifest.units[rows]
        columns = positions, targets, domains, contents, units
        return Examples(manifest.pixels, *columns, self.digest, volumes, views or None)


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """Rows whose labels, if they have any, are in neither their examples nor their digest.

    `domains` are the labelled data's, by which theirs are numbered.
    """

    manifest: Manifest
    rows: np.ndarray
    domains: tuple[str, ...]

    @cached_property
    def digest(self) -> str:
        return _summed(self.manifest.rows[["digest", "digest_rest"]].to_numpy()[self.rows])

    def __len__(self) -> int:
        return len(self.rows)

    def indices(self) -> np.ndarray:
        return self.rows

    def examples(self) -> Examples:
        examples = Listed(self.manifest, self.rows).examples()
        numbers = pd.Index(self.domains).get_indexer(self.manifest.domains)[examples.domains]
        return replace(
            examples, targets=np.full(len(self), -1), domains=numbers, digest=self.digest
        )


def rows_in_any(quotas: Iterable[Quota]) -> np.ndarray:
    """A shuffle's quotas nest, so only the largest of each cell has to be listed."""
    most: dict[Shuffle, np.ndarray] = {}
    for quota in quotas:
        most[quota.shuffle] = np.maximum(most.get(quota.shuffle, 0), quota.counts)
    return np.concatenate([Quota(shuffle, counts).indices() for shuffle, counts in most.items()])


def _summed(hashes: np.ndarray) -> str:
    high, low = hashes.sum(axis=0).tolist()
    return f"{high:016x}{low:016x}"


def percent_of(counts: np.ndarray, percent: float) -> np.ndarray:
    return np.round(counts * percent / 100).astype(np.int64)
