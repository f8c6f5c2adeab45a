"""The images of a training: described as rows, and written out for a worker."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from medlib.digests import digest_of


@dataclass(frozen=True)
class Examples:
    """Images as positions among the `Squares` at `pixels`. `contents` are hashes of their pixels.

    `targets` are class numbers or, with several labels an image, 0 or 1 for each class, or -1 where
    that is uncertain. `volumes` number the slices' volumes, if there are any. `views` are those
    that the slices are of. A patient's images share a number in `units`.
    """

    pixels: Path
    positions: np.ndarray
    targets: np.ndarray
    domains: np.ndarray
    contents: np.ndarray
    units: np.ndarray
    digest: str
    volumes: np.ndarray | None = None
    views: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: np.ndarray) -> Examples:
        digest = digest_of(self.digest, rows.tolist())
        volumes = None if self.volumes is None else self.volumes[rows]
        positions, targets, domains, contents, units = (column[rows] for column in self.columns)
        return Examples(self.pixels, positions, targets, domains, contents, units, digest, volumes)

    def joined(self, more: Examples) -> Examples:
        """For training, which reads no volumes."""
        pairs = zip(self.columns, more.columns, strict=True)
        positions, targets, domains, contents, units = map(np.concatenate, pairs)
        digest = digest_of(self.digest, more.digest)
        return Examples(self.pixels, positions, targets, domains, contents, units, digest)

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.positions, self.targets, self.domains, self.contents, self.units

    def placement(self) -> str:
        """Hash of the images' domains, and of which of them share a patient."""
        _, firsts, units = np.unique(self.units, return_index=True, return_inverse=True)
        return hashlib.sha256(np.append(self.domains, firsts[units]).astype("<i4")).hexdigest()

    def copy_numbers(self, copies: int) -> np.ndarray:
        """(copies, images): what each copy of each image is cached under."""
        return self.contents + np.arange(copies, dtype=np.uint64)[:, None]

    def scored(self) -> np.ndarray:
        """The rows that count in a score: one for each volume."""
        return np.arange(len(self)) if self.volumes is None else first_slices(self.volumes)


def first_slices(volumes: np.ndarray) -> np.ndarray:
    """Where each volume's number first occurs, in ascending order."""
    return np.sort(np.unique(volumes, return_index=True)[1])


class Rows(Hashable, Protocol):
    """Some rows of a manifest, described rather than listed, so that large plans stay cheap."""

    @property
    def digest(self) -> str:
        """Hash of the rows' pixels and targets."""

    def __len__(self) -> int: ...

    def indices(self) -> np.ndarray:
        """Ascending row numbers in the manifest."""

    def examples(self) -> Examples: ...


@dataclass(frozen=True)
class Selection:
    classes: tuple[str, ...]
    train: Rows
    validation: Rows
    test: Rows
    unlabelled: Rows | None = None
