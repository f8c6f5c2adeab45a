"""Per-cell quotas cut from one seeded shuffle.

Smaller quotas nest inside larger ones, and a specialist sees the pooled model's own images. An
image's place in the shuffle comes from its pixels, so changing it moves no other.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medlib.data.manifest import Manifest
from medlib.spec import Examples


def scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: a fixed one-to-one mixing of uint64."""
    numbers = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)


class Shuffle:
    """One split's rows, cell after cell, each cell in a seeded random order."""

    def __init__(self, manifest: Manifest, split: str, seed: int) -> None:
        self.manifest = manifest
        self.counts = manifest.counts[split]
        self.starts = self.counts.cumsum() - self.counts.ravel()
        rows = manifest.split_rows[split]
        digests = manifest.rows[["digest", "digest_rest"]].to_numpy()[rows]
        order = np.lexsort(
            (scramble(digests[:, 0] ^ scramble(np.array([seed]))), manifest.cells[rows])
        )
        self.order = rows[order]
        # A set of rows hashes to the sum of their hashes, so a quota costs a subtraction a cell.
        hashes = scramble(digests ^ scramble(manifest.targets[rows])[:, None])[order]
        self.running_hash = np.vstack([np.zeros((1, 2), np.uint64), hashes.cumsum(axis=0)])

    def take(self, quota: np.ndarray) -> "Quota":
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
        high, low = (running[starts + self.counts] - running[starts]).sum(axis=0).tolist()
        return f"{high:016x}{low:016x}"

    def __len__(self) -> int:
        return int(self.counts.sum())

    def indices(self) -> np.ndarray:
        order, starts = self.shuffle.order, self.shuffle.starts
        parts = [order[at : at + count] for at, count in zip(starts, self.counts, strict=True)]
        return np.sort(np.concatenate(parts))

    def examples(self) -> Examples:
        manifest, rows = self.shuffle.manifest, self.indices()
        return Examples(
            manifest.pixels, manifest.rows.position.to_numpy()[rows], manifest.targets[rows]
        )


def percent_of(counts: np.ndarray, percent: float) -> np.ndarray:
    return np.round(counts * percent / 100).astype(np.int64)
