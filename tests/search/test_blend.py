"""Calibration and blending, on logits whose truth is known."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

from medlib.search.blend import best_blend, fit_blend


def evidence(targets, rng, strength=1.5):
    """The exact log likelihoods of a noisy one-hot measurement."""
    return strength * (strength * np.eye(3)[targets] + rng.normal(size=(len(targets), 3)))


@pytest.fixture
def targets():
    return np.random.default_rng(0).choice(3, 20_000, p=[0.8, 0.15, 0.05])


def test_calibration_undoes_a_temperature_and_a_lean_whatever_validations_mix(targets):
    true = evidence(targets, np.random.default_rng(1))
    distorted = 2.5 * true + [2, 0, -1]
    _, blend, loss = fit_blend([distorted], targets)
    chances = softmax(blend.of([distorted]), axis=1)

    assert blend.weights == pytest.approx([0.4], abs=0.02)
    assert abs(chances - softmax(true, axis=1)).max() < 0.04
    even = compute_sample_weight("balanced", targets)
    assert loss == pytest.approx(log_loss(targets, chances, sample_weight=even), abs=2e-3)


def test_a_blend_takes_independent_evidence_and_leaves_noise_and_copies(targets):
    rng = np.random.default_rng(1)
    one, other, noise = evidence(targets, rng), evidence(targets, rng), evidence(0 * targets, rng)
    members, blend, _ = best_blend([one, noise, other], targets)

    assert members == (0, 2)
    assert blend.weights == pytest.approx([1, 1], abs=0.06)
    assert best_blend([one, one], targets).members == (0,)


def test_a_few_images_move_little_and_a_class_with_none_not_at_all():
    targets = np.array([0, 0, 1])
    blend = fit_blend([5 * np.eye(3)[targets] + [0, 0, 3]], targets).blend

    assert blend.weights == pytest.approx([1], abs=0.05)
    assert blend.biases[2] == 0
    assert best_blend([np.empty((0, 3))] * 2, targets[:0]).blend.weights == (0.5, 0.5)


def test_each_of_several_labels_is_calibrated_and_uncertain_ones_count_for_nothing():
    rng = np.random.default_rng(0)
    present = rng.random((20_000, 2)) < [0.5, 0.1]
    true = 2 * (present - 0.5) * 2 + 2 * rng.normal(size=present.shape)
    targets = np.where(rng.random(present.shape) < 0.2, -1, present)
    distorted = np.where(targets < 0, 9, 2 * true + [1, -1])
    calibrated = fit_blend([distorted], targets).blend.of([distorted])

    assert abs(expit(calibrated) - expit(true))[targets >= 0].max() < 0.04
