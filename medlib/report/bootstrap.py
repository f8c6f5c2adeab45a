"""The paired bootstrap over seeds and test patients, as weights.

Row 0 of each set of weights is the sample itself, and the rest are resamples. Every model is
scored under the same weights, which is what pairs them.
"""

import numpy as np

RESAMPLES = 1000
# Fewer test patients than this say too little about others to give an interval.
FEWEST_UNITS = 5


def image_weights(units: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(1 + resamples, images), summing to 1 within each group. A unit's images share a weight.

    These are Rubin's Bayesian bootstrap weights, which never leave a small group empty.
    """
    distinct, unit_of_image = np.unique(units, return_inverse=True)
    shape = len(distinct), 1 + RESAMPLES
    weights = np.random.default_rng(0).standard_exponential(shape, np.float32)[unit_of_image]
    weights[:, 0] = 1
    weights += np.finfo(np.float32).tiny
    for group in np.unique(groups):
        members = groups == group
        weights[members] /= weights[members].sum(axis=0)
    if len(distinct) < FEWEST_UNITS:
        weights[:, 1:] = np.nan
    return weights.T


def seed_weights(count: int) -> np.ndarray:
    """(1 + resamples, seeds). Drawing one seed fewer than there are makes the variance unbiased."""
    draws = max(count - 1, 1)
    even = np.full(count, 1 / count)
    return np.vstack([even, np.random.default_rng(1).multinomial(draws, even, RESAMPLES) / draws])


def interval(draws: np.ndarray) -> np.ndarray:
    """The ends of the 95% interval (2, ...) from values under the weights (..., 1 + resamples)."""
    return np.percentile(draws[..., 1:], [2.5, 97.5], axis=-1)


def estimate(draws: np.ndarray) -> tuple[float, float, float]:
    """One quantity's value in the sample, and the ends of its interval."""
    return draws[0], *interval(draws)
