"""A dataset's decoded images, which may lie in several shards of the pixel cache.

A view is a small file beside the shards that says where each image is.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medlib.files import sealing

IMAGES, THUMBNAILS = ".npy", ".thumbnails"
# A map keeps every page that it has read, so a larger file is mapped anew each time.
MOST_MAPPED_BYTES = 2**28


def write_view(path: Path, shards: Sequence[str], places: np.ndarray, channels: int) -> None:
    """`places` (images, 2) has each image's shard, and its row there."""
    with sealing(path) as partial, partial.open("wb") as file:
        np.savez(file, shards=np.array(shards, str), places=places, channels=channels)


class Squares:
    """Reads as a uint8 array (images, side, side, 1 or 3) does, by a position or by several."""

    def __init__(self, view: Path, kind: str = IMAGES) -> None:
        with np.load(view) as stated:
            self.paths = [view.with_name(name + kind) for name in stated["shards"]]
            self.places = stated["places"]
            channels = int(stated["channels"]) if kind == IMAGES else 1
        self.maps = [np.asarray(np.load(path, "r")) for path in self.paths]
        side = self.maps[0].shape[1] if self.maps else 0
        self.shape = len(self.places), side, side, channels
        self.nbytes = int(np.prod(self.shape))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, positions: Any) -> np.ndarray:
        shards, rows = np.moveaxis(self.places[positions], -1, 0)
        squares = np.empty((*np.shape(rows), *self.shape[1:]), np.uint8)
        for shard in np.unique(shards):
            array, is_here = self.maps[shard], shards == shard
            array = np.load(self.paths[shard], "r") if array.nbytes > MOST_MAPPED_BYTES else array
            # A grey image may share a shard with colour ones, and the other way round.
            squares[is_here] = array[rows[is_here], :, :, : self.shape[3]]
        return squares
