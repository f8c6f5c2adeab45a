"""Calibrate models on validation, alone or together, as if every class were equally common."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logit

from medlib.metrics import even_weights
from medlib.spec import Blend

# What is expected before any image is seen, which is what keeps a small validation split from
# deciding much: the spreads of a weight about an even share, and of a bias about zero.
WEIGHT_SPREAD, BIAS_SPREAD = 0.3, 0.5
# Each further member must take this share off the loss.
LEAST_GAIN = 0.01
# No member is turned upside down, or made to say nothing.
LEAST_WEIGHT = 0.01


class Fitted(NamedTuple):
    """`members` are places among the models offered. `loss` is the log loss, with its penalty."""

    members: tuple[int, ...]
    blend: Blend
    loss: float


def best_blend(logits: Sequence[np.ndarray], targets: np.ndarray) -> Fitted:
    """Of every choice of members. With no validation images, all of them alike."""
    places = range(len(logits))
    if not len(targets):
        return fit_blend(logits, targets, tuple(places))
    choices = (some for count in places for some in itertools.combinations(places, count + 1))
    fits = (fit_blend(logits, targets, members) for members in choices)
    return min(fits, key=lambda fit: fit.loss * (1 + LEAST_GAIN) ** len(fit.members))


def fit_blend(
    logits: Sequence[np.ndarray], targets: np.ndarray, members: tuple[int, ...] = (0,)
) -> Fitted:
    """A weight for each member and a bias for each class."""
    stacked = np.stack([logits[place] for place in members])
    count, _, classes = stacked.shape
    expected = np.append(np.full(count, 1 / count), np.zeros(classes))
    spreads = np.append(np.full(count, WEIGHT_SPREAD), np.full(classes, BIAS_SPREAD))
    values, loss = expected, np.inf
    if (shares := even_weights(targets)).any():
        effective_images = 1 / (shares**2).sum()

        def penalised(values: np.ndarray) -> tuple[float, np.ndarray]:
            mixed = np.tensordot(values[:count], stacked, 1) + values[count:]
            error, slopes = _log_loss(mixed, targets, shares)
            gradient = np.append(np.tensordot(stacked, slopes, 2), slopes.sum(axis=0))
            pull = (values - expected) / spreads**2 / effective_images
            return error + pull @ (values - expected) / 2, gradient + pull

        bounds = [(LEAST_WEIGHT, None)] * count + [(None, None)] * classes
        found = minimize(penalised, expected, jac=True, bounds=bounds)
        values, loss = found.x, found.fun
    even = (0.5 if targets.ndim == 2 else 1 / classes,) * classes
    weights, biases = np.split(values.round(6), [count])
    return Fitted(members, Blend(tuple(weights.tolist()), tuple(biases.tolist()), even), loss)


def shifted(blend: Blend, offsets: np.ndarray) -> Blend:
    return replace(blend, biases=tuple((blend.biases + offsets).tolist()))


def frequencies(targets: np.ndarray, class_count: int) -> np.ndarray:
    """Of each class or label, none of them quite 0 or 1."""
    if targets.ndim == 2:
        return ((targets == 1).sum(axis=0) + 0.5) / ((targets >= 0).sum(axis=0) + 1)
    return (np.bincount(targets, minlength=class_count) + 0.5) / (len(targets) + class_count / 2)


def prior_logits(targets: np.ndarray, class_count: int) -> np.ndarray:
    """What moves logits from even classes to these targets' frequencies."""
    return (logit if targets.ndim == 2 else np.log)(frequencies(targets, class_count))


def _log_loss(
    logits: np.ndarray, targets: np.ndarray, shares: np.ndarray
) -> tuple[float, np.ndarray]:
    """And its gradient. A class that has no image here is not thereby unlikely, so it sits out."""
    if targets.ndim == 2:
        errors = np.logaddexp(0, np.where(targets == 1, -logits, logits))
        return (shares * errors).sum(), shares * (expit(logits) - (targets == 1))
    truth = targets[:, None] == np.arange(logits.shape[1])
    chances = log_softmax(np.where(truth.any(axis=0), logits, -np.inf), axis=1)
    return -shares @ chances[truth], shares[:, None] * (np.exp(chances) - truth)
