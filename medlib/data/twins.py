"""Find images that are copies of each other, even resized, recompressed or mirrored.

Two images are twins when their 32 px grey thumbnails correlate after a band-pass, which keeps
structure and drops both the overall outline and the noise. In the cosine basis that filter is a
weight for each coefficient, and a mirror is a change of signs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from filelock import FileLock
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from medlib.data.pixels import Pixels
from medlib.data.readers.decode import BILINEAR, THUMBNAIL_SIDE
from medlib.files import keep_if_sound, sealing
from medlib.squares import Squares

TWIN, NEIGHBOUR = 0.995, 0.9
BLURS, FREQUENCIES = (1, 2), 18
# Images are sorted by a random hash of their looks, and compared within blocks. Twins rarely
# fall apart in every one of the orders, and the time grows with the images, not their pairs.
BLOCK, ORDERS = 256, 12
CHUNK, MOST_NEIGHBOURS = 8192, 5
UNIT = 2**14  # features are kept as 16-bit fractions of this
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Twins:
    """`group` has one number for all copies of an image. `neighbours` (pairs, 2) are only alike."""

    group: np.ndarray
    neighbours: np.ndarray
    blank: np.ndarray


def twins_of(pixels: Pixels) -> Twins:
    """Found once, and kept beside the pixels."""
    if pixels.problems:
        return find_twins([pixels])
    path = pixels.path.with_suffix(f".twins-{TWIN}-{NEIGHBOUR}")
    with FileLock(f"{path}.lock"):
        if not keep_if_sound(path):
            twins = find_twins([pixels])
            with sealing(path) as partial, partial.open("wb") as file:
                np.savez(file, **vars(twins))
        with np.load(path) as arrays:
            return Twins(**arrays)


# The products are too small to share out, and idle threads would fight other work for the cores.
@threadpool_limits.wrap(1, "blas")
def find_twins(datasets: Sequence[Pixels]) -> Twins:
    """Images are numbered through the datasets in turn."""
    digests = np.concatenate([pixels.index["digest"][:, 0] for pixels in datasets])
    _, firsts, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    features, blank = _features([pixels.thumbnails() for pixels in datasets], len(digests))
    # In order of digest, so that the order of files changes nothing.
    searched = firsts[~blank[firsts]]
    group, neighbours = firsts[copy_of], np.empty(0, np.int64)
    typical = features[searched[:CHUNK], : features.shape[1] // 2].sum(axis=0, dtype=np.float32)
    # In a small dataset the average image is too close to each one to tell what is common.
    typical *= (len(searched) > BLOCK) / (float(np.linalg.norm(typical)) or 1)
    for order in _orders(features, searched):
        blocks = [order[at : at + BLOCK] for at in range(0, len(order), BLOCK)]
        twins, alike = zip(*(_pairs(features, block, typical) for block in blocks), strict=True)
        group = _joined(group, np.concatenate(twins))
        # A pair is one number, so that repeats from other orders fall away.
        neighbours = np.union1d(neighbours, np.sort(np.concatenate(alike)) @ [len(digests), 1])
    pairs = np.column_stack([neighbours // len(digests), neighbours % len(digests)])
    return Twins(group, pairs[group[pairs[:, 0]] != group[pairs[:, 1]]], blank)


def _features(arrays: Sequence[Squares], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors, with the coefficients that a mirror keeps first; and which images are blank."""
    features, blank = np.empty((count, FREQUENCIES**2), np.int16), np.empty(count, bool)
    squares = (np.pi * np.arange(FREQUENCIES) / THUMBNAIL_SIDE) ** 2
    fine, coarse = (np.exp(-(squares[:, None] + squares) * blur**2 / 2) for blur in BLURS)
    even_first = np.r_[0:FREQUENCIES:2, 1:FREQUENCIES:2]
    at = 0
    for array in arrays:
        basis, step = _cosines(array.shape[1]), max(1, 2**22 // array[0].size)
        for start in range(0, len(array), step):
            images = array[start : start + step].astype(np.float32)
            grey = images @ LUMA if images.shape[-1] == 3 else images[..., 0]
            # (images, horizontal frequency, vertical frequency)
            vectors = ((basis @ grey @ basis.T).mT * (fine - coarse))[:, even_first]
            vectors = vectors.reshape(len(grey), -1)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            features[at : at + len(grey)] = (UNIT * vectors / np.maximum(lengths, 1e-6)).round()
            blank[at : at + len(grey)] = np.ptp(grey, axis=(1, 2)) < 1
            at += len(grey)
    return features, blank


@cache
def _cosines(side: int) -> np.ndarray:
    """(frequencies, side): resizes to a thumbnail as Pillow does, then takes the transform."""
    resize = Image.fromarray(np.eye(side, dtype=np.float32)).resize(
        (side, THUMBNAIL_SIDE), BILINEAR
    )
    angles = np.outer(np.arange(FREQUENCIES), np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi
    cosines = np.cos(angles / THUMBNAIL_SIDE)
    cosines[0] /= 2**0.5
    return (cosines @ np.asarray(resize)).astype(np.float32)


def _orders(features: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The rows sorted by hashes of their coefficients' sizes, which a mirror does not change."""
    if len(rows) <= BLOCK:
        return [rows] if len(rows) else []
    planes = np.random.default_rng(0).standard_normal((features.shape[1], ORDERS * 32), np.float32)
    centre = np.abs(features[rows[:CHUNK]]).mean(axis=0, dtype=np.float32)
    hashes = np.concatenate(
        [
            np.packbits((np.abs(features[rows[at : at + CHUNK]]) - centre) @ planes > 0, axis=1)
            for at in range(0, len(rows), CHUNK)
        ]
    ).view(">u4")
    return [rows[np.argsort(column, kind="stable")] for column in hashes.T]


def _pairs(
    features: np.ndarray, rows: np.ndarray, typical: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Within a block: enough pairs to connect its twins, and its neighbours."""
    kept, flipped = np.hsplit(features[rows] * np.float32(1 / UNIT), 2)
    # A copy, since NumPy's shortcut for a matrix times its own transpose is the slower here.
    correlation = np.abs(flipped @ flipped.T.copy())
    correlation += kept @ kept.T.copy()
    np.fill_diagonal(correlation, 0)
    one, other = np.divmod(np.flatnonzero(correlation > NEIGHBOUR), len(rows))
    products, pairs = correlation[one, other], np.column_stack([one, other])
    twins = pairs[products > TWIN]
    # A crowd of copies has too many pairs to keep. Each joins its first and its last twin.
    ends = np.flatnonzero(np.diff(twins[:, 0], prepend=-1, append=len(rows)))
    joins = twins[np.r_[ends[:-1], ends[1:] - 1]]

    # Any two retinas share their outline, so neighbours must share what is particular to them.
    shared = kept @ typical
    own = np.sqrt(np.maximum(1 - shared**2, 0))
    alike = products - shared[one] * shared[other] > NEIGHBOUR * own[one] * own[other]
    pairs = pairs[alike & (products <= TWIN)]
    few = np.bincount(pairs[:, 0], minlength=len(rows)) <= MOST_NEIGHBOURS
    return rows[joins], rows[pairs[few[pairs].all(axis=1)]]


def _joined(group: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(len(pairs)), tuple(group[pairs].T)), shape=(len(group),) * 2)
    return connected_components(graph, directed=False)[1][group]
