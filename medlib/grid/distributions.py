"""The paper's 24 uneven distributions of images over classes and domains (section 2.3)."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from medlib.data.splits import VALIDATION_FRACTION


@dataclass(frozen=True)
class Distribution:
    """A normal over class numbers, centred on 0, times a normal over domain numbers."""

    label_sd: int
    domain_mean: int
    domain_sd: int

    def counts(self, shape: tuple[int, int], peak: int) -> tuple[np.ndarray, np.ndarray]:
        """Training and validation images (classes, domains); `peak` in all in the fullest cell."""
        weights = np.outer(
            _weights(shape[0], 0, self.label_sd),
            _weights(shape[1], self.domain_mean, self.domain_sd),
        )
        train, validation = (
            np.round(peak * share * weights).astype(np.int64)
            for share in (1 - VALIDATION_FRACTION, VALIDATION_FRACTION)
        )
        return train, validation


DISTRIBUTIONS = {
    f"d{label_sd}_m{mean}_s{sd}": Distribution(label_sd, mean, sd)
    for label_sd, mean, sd in itertools.product((3, 5, 9, 17), (0, 2), (1, 3, 5))
}


def _weights(count: int, mean: float, sd: float) -> np.ndarray:
    """The normal's mass on each [k, k + 1), over the largest such mass."""
    mass = np.diff(ndtr((np.arange(count + 1) - mean) / sd))
    return mass / mass.max()
