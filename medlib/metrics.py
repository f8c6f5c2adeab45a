"""Scores of logits (images, classes), under any number of weightings of the images at once.

Targets are class numbers (images,) or, for several labels an image, 0 or 1 (images, classes),
where -1 is uncertain and counts for nothing.
Weights are (weightings, images). Written on NumPy, since a GPU node may have no scikit-learn.
"""

from collections.abc import Callable

import numpy as np


def accuracy(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With several labels an image, the share of its labels that are right."""
    calls, truth = decisions(logits, targets)
    if targets.ndim == 2:
        return weights @ (calls == targets).sum(axis=1) / (weights @ (targets >= 0).sum(axis=1))
    return weights @ (calls & truth).any(axis=1) / weights.sum(axis=1)


def recalls(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(weightings, classes), blank for a class that no image has."""
    return _found(*decisions(logits, targets), weights)


def balanced_accuracy(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Mean recall; with several labels an image, the mean of sensitivity and specificity."""
    calls, truth = decisions(logits, targets)
    found = _found(calls, truth, weights)
    if targets.ndim == 2:
        found = (found + _found(~calls, targets == 0, weights)) / 2
    return _mean_of_defined(found)


def auroc(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each class against the rest, averaged over the classes that have images on both sides."""
    _, truth = decisions(logits, targets)
    absent = targets == 0 if targets.ndim == 2 else ~truth
    evidence = log_odds(logits, targets.ndim == 2)
    areas = np.full((len(weights), truth.shape[1]), np.nan)
    for k in np.flatnonzero(truth.any(axis=0) & absent.any(axis=0)):
        order = np.argsort(evidence[absent[:, k], k])
        negatives, positives = evidence[absent[:, k], k][order], evidence[truth[:, k], k]
        below = np.pad(weights[:, absent[:, k]][:, order].cumsum(axis=1), ((0, 0), (1, 0)))
        # A tie counts as half.
        beaten = below[:, negatives.searchsorted(positives)]
        beaten = (beaten + below[:, negatives.searchsorted(positives, "right")]) / 2
        areas[:, k] = np.average(beaten, axis=1, weights=weights[:, truth[:, k]]) / below[:, -1]
    return _mean_of_defined(areas)


METRICS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "accuracy": accuracy,
    "balanced_accuracy": balanced_accuracy,
    "auroc": auroc,
}


def score(metric: str, logits: np.ndarray, targets: np.ndarray) -> float | None:
    """The plain, unweighted score, or None where these images do not define it."""
    if not len(targets):
        return None
    value = METRICS[metric](logits, targets, np.ones((1, len(targets)))).item()
    return None if np.isnan(value) else value


def even_weights(targets: np.ndarray) -> np.ndarray:
    """Each answer's share of a mean in which classes weigh alike, or each label's two sides."""
    if targets.ndim == 2:
        sides = targets == 0, targets == 1
        weights = sum(side / side.sum(axis=0).clip(min=1) for side in sides)
        weights = weights * (sides[0].any(axis=0) & sides[1].any(axis=0))
    else:
        weights = 1 / np.bincount(targets)[targets]
    return weights / (weights.sum() or 1)


def by_volume(logits: np.ndarray, volumes: np.ndarray) -> np.ndarray:
    """Give each slice the mean logits of its volume."""
    _, volume, sizes = np.unique(volumes, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), logits.shape[1]), logits.dtype)
    np.add.at(sums, volume, logits)
    return sums[volume] / sizes[volume, None].astype(logits.dtype)


def log_odds(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """Of each class against the rest. Unlike probabilities, these do not saturate into ties."""
    if multi_label:
        return logits
    # The classes before each one, and those after it.
    padded = np.pad(
        logits.astype(np.result_type(logits, np.float32)), ((0, 0), (1, 1)), constant_values=-np.inf
    )
    before = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
    after = np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, -3::-1]
    return logits - np.logaddexp(before, after)


def probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds(logits.astype(float), multi_label)))


def calls_of(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    return logits > 0 if multi_label else logits.argmax(1)[:, None] == np.arange(logits.shape[1])


def decisions(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the model calls and what is true, both boolean (images, classes)."""
    truth = targets == 1 if targets.ndim == 2 else targets[:, None] == np.arange(logits.shape[1])
    return calls_of(logits, targets.ndim == 2), truth


def _found(calls: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (weights @ (calls & truth)) / (weights @ truth)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    defined = ~np.isnan(values[0])
    return values[:, defined].mean(axis=1) if defined.any() else values[:, 0]
