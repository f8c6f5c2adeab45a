"""Features on disk, each under a number for its image's content, whichever table lists it."""

import contextlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
from filelock import Timeout
from numpy.lib.format import open_memmap

from medlib.digests import digest_of
from medlib.files import is_sound, keep_if_sound, sealing
from medlib.store import Store

# Numbers fall into so many parts, each with its lock, so that workers can fill a cache together.
PARTS = 8
# A last batch is padded, so parts with fewer numbers than this are filled as one.
FEWEST_AT_ONCE = 120
# The features of some numbers, in batches.
Compute = Callable[[np.ndarray], Iterable[np.ndarray]]


class FeatureCache:
    """A shard is an array of features, and beside it their numbers in ascending order."""

    def __init__(self, store: Store, key: str) -> None:
        self.store, self.key = store, key
        self.folder = store.folder(f"features/{key}")
        self.shards: list[Path] = []

    def find(self, numbers: np.ndarray) -> np.ndarray:
        """(..., 2): each one's place among `shards`, or -1 if it is in none, and its row there."""
        places = np.full((*numbers.shape, 2), -1)
        for listing in filter(is_sound, sorted(self.folder.glob("*.numbers"))):
            held, shard = np.fromfile(listing, np.uint64), listing.with_suffix(".npy")
            rows = held.searchsorted(numbers).clip(max=len(held) - 1)
            if (is_here := (held[rows] == numbers) & (places[..., 0] < 0)).any() and is_sound(
                shard
            ):
                self.shards += [] if shard in self.shards else [shard]
                places[is_here, 0], places[is_here, 1] = self.shards.index(shard), rows[is_here]
        return places

    def fill(self, missing: np.ndarray, compute: Compute, shape: tuple[int, ...]) -> None:
        """First the parts that no other worker is making, and then it waits for the rest."""
        count = min(max(len(missing) // FEWEST_AT_ONCE, 1), PARTS)
        groups = [parts.tolist() for parts in np.array_split(range(PARTS), count)]
        for timeout in 0, -1:
            for parts in list(groups):
                with contextlib.suppress(Timeout), contextlib.ExitStack() as locks:
                    for part in parts:
                        locks.enter_context(self.store.lock(f"{self.key}-{part}").acquire(timeout))
                    numbers = np.unique(missing[np.isin(missing % PARTS, parts)])
                    groups.remove(parts)
                    self._fill_parts(parts, numbers, compute, shape)

    def read(self, places: np.ndarray) -> np.ndarray:
        """`places` are (features, 2), from `find`."""
        features = np.empty(0)
        for shard in np.unique(places[:, 0]):
            path, is_here = self.shards[shard], places[:, 0] == shard
            array = _mapped(path, path.stat().st_mtime_ns)
            if not len(features):
                features = np.empty((len(places), *array.shape[1:]), np.float32)
            features[is_here] = array[places[is_here, 1]]
        return features

    def _fill_parts(
        self, parts: list[int], numbers: np.ndarray, compute: Compute, shape: tuple[int, ...]
    ) -> None:
        for listing in (path for part in parts for path in self.folder.glob(f"{part}-*.numbers")):
            keep_if_sound(listing, listing.with_suffix(".npy"))
        if not len(numbers := numbers[self.find(numbers)[:, 0] < 0]):
            return
        shard = self.folder / f"{parts[0]}-{digest_of(numbers.tolist())}.npy"
        with sealing(shard) as partial:
            array, done = open_memmap(partial, "w+", np.float32, (len(numbers), *shape)), 0
            for batch in compute(numbers):
                array[done : done + len(batch)] = batch
                done += len(batch)
            del array
        with sealing(shard.with_suffix(".numbers")) as partial:
            numbers.tofile(partial)


@lru_cache(maxsize=256)
def _mapped(shard: Path, written: int) -> np.ndarray:
    return np.asarray(np.load(shard, "r"))
