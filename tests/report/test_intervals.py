"""Intervals against exact ones, and the pages' sentences in a simulation with a known truth."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from medlib.grid import answer
from medlib.report.intervals import Draws
from medlib.report.scorer import Scorer
from medlib.studies import MedVTABTables
from medlib.tasks import diagnosis, tables
from medlib.tasks.results import TaskResults, draws_table
from tests.helpers import store_predictions

ACCURACY, SEED_SD = 0.7, 0.035 / 2**0.5  # so that a difference has 3.5 points


def as_logits(right):
    """For images that are all of class 0."""
    return list(np.stack([right, ~right], axis=-1).astype(np.float32))


def recall(right, count, images_per_patient=1):
    patients = np.arange(count).repeat(images_per_patient)
    scorer = Scorer.of(0 * patients, patients, 2)
    return scorer.recalls(as_logits(patients[None] < right))[0].estimate()


@pytest.mark.parametrize("images_per_patient", [1, 10])
def test_a_large_count_has_the_binomial_interval_over_patients(images_per_patient):
    wilson = stats.binomtest(280, 400).proportion_ci(method="wilson")

    assert recall(280, 400, images_per_patient) == pytest.approx((0.7, *wilson), abs=0.004)


@pytest.mark.parametrize(("right", "count"), [(0, 6), (6, 6), (1, 8), (19, 20), (0, 40)])
def test_a_small_count_has_about_the_exact_interval(right, count):
    exact = stats.binomtest(right, count).proportion_ci()

    assert recall(right, count)[1:] == pytest.approx(exact, abs=0.08)


@pytest.mark.parametrize("sizes", [[3] * 7, [1] * 20, [200, 30, 30, 3]])
@pytest.mark.parametrize("recalls", [(0.6,), (0.95, 0.1), (0.9, 0.8)])
def test_a_balanced_accuracy_over_small_classes_is_covered(sizes, recalls):
    rng, count = np.random.default_rng(0), len(sizes)
    targets, chances = np.arange(count).repeat(sizes), np.resize(recalls, count)
    scorer, covered = Scorer.of(targets, np.arange(len(targets)), count), []
    for _ in range(200):
        wrong = rng.random(len(targets)) > chances[targets]
        found = scorer.score("balanced_accuracy", [np.eye(count)[(targets + wrong) % count]])
        _, low, high = found.estimate()
        covered.append(low <= chances.mean() <= high)

    assert np.mean(covered) >= 0.92


def test_where_only_seeds_vary_the_intervals_are_students_and_welchs():
    scores = np.array([[0.60, 0.62, 0.65], [0.50, 0.51, 0.58]])
    draws = Draws(scores[..., None].repeat(9, axis=-1), np.zeros((2, 4)))

    student = stats.ttest_1samp(scores[0], 0).confidence_interval()
    welch = stats.ttest_ind(*scores, equal_var=False).confidence_interval()
    assert draws[0].estimate()[1:] == pytest.approx(student)
    assert draws.lead(0, 1)[1:] == pytest.approx(welch)


class World:
    """Methods that err on the same hard images, each with its own quirks, and noisy seeds."""

    def __init__(self, images, seeds):
        self.rng, self.seeds = np.random.default_rng([images, seeds]), seeds
        self.scorer = Scorer.of(np.zeros(images, int), np.arange(images), 2)

    def results(self, methods, lead=0.0):
        """The first method is `lead` ahead of the others. Validation shares each seed's luck."""
        rng, images = self.rng, len(self.scorer.targets)
        skill = rng.normal(ACCURACY - lead / 2, SEED_SD, (methods, self.seeds))
        skill[0] += lead
        parts = {0.7: (1, 1), 0.1: (methods, 1), 0.2: (methods, self.seeds)}
        hardness = sum(share**0.5 * rng.normal(size=(*s, images)) for share, s in parts.items())
        right = hardness < stats.norm.ppf(skill.clip(0, 1))[..., None]
        # One product, where `Scorer.score` would make one for each run.
        values = right.reshape(-1, images).astype(np.float32) @ self.scorer.weights.T
        strata = self.scorer.strata("accuracy")
        draws = Draws.of(values.reshape(methods, self.seeds, -1), strata)
        score, low, high = draws.estimate()
        means = pd.DataFrame({"method": list("abcdefghijkl")[:methods], "score": score}).assign(
            **{"task": "t", "backbone": "v", "metric": "accuracy", "seeds": self.seeds},
            **{"low": low, "high": high, "trainable_params": 1},
            validation_score=skill.mean(axis=1) + rng.normal(0, 0.01, methods),
        )
        record, run = SimpleNamespace(validation_score=1), SimpleNamespace(seed=0)
        outcomes = [[SimpleNamespace(entry=n, record=record, run=run)] for n in range(methods)]
        tables = (
            None,
            pd.DataFrame({"seed": range(self.seeds)}),
            means,
            None,
            draws_table(draws),
            None,
        )
        return TaskResults("", *tables, ["method"], {}, range(methods), outcomes)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("images", [20, 300, 5000])
@pytest.mark.slow
def test_under_a_true_null_intervals_cover_and_no_method_is_called_better(images, seeds):
    world = World(images, seeds)
    trials = [world.results(12) for _ in range(150)]
    means = pd.concat(results.means for results in trials)
    pairs = [r.resampled.lead(first, first + 1) for r in trials for first in range(0, 12, 2)]

    assert means.eval("low <= @ACCURACY <= high").mean() >= 0.92
    assert np.mean([low <= 0 <= high for _, low, high in pairs]) >= 0.92
    assert np.mean(["clearly better" in diagnosis.verdict(r) for r in trials]) <= 0.07


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("images", [20, 300, 5000])
@pytest.mark.slow
def test_a_lead_of_three_standard_errors_is_mostly_found(images, seeds):
    world = World(images, seeds)
    error = np.std([world.results(2).means.score.diff()[1] for _ in range(200)])
    verdicts = [diagnosis.verdict(world.results(2, 3 * error)) for _ in range(200)]

    assert np.mean(["chose a." in text and "clearly better" in text for text in verdicts]) > 0.5


def test_one_seed_speaks_of_its_models_and_never_of_a_method(miniature_task, table, make_study):
    study = MedVTABTables(**miniature_task, data=table, methods=["linear", "bias"])
    store_predictions(study, lambda run, targets: (targets + (run.model.method == "bias")) % 3)
    results = study.run()
    grid = make_study()
    store_predictions(grid, lambda run, targets: (targets + (len(targets) < 24)) % 3)
    advice = str(
        answer.answer(
            grid.run(), answer.Recommendation("sampled", "multi-domain", {"": None}, "x", [])
        )
    )

    assert "the saved model is ahead of the one trained here with bias" in diagnosis.verdict(
        results
    )
    assert "clearly better" not in diagnosis.verdict(results)
    assert tables.leads(results, ["task"]).frame.verdict.item() == "this model is behind"
    assert "in this one training, the multi-domain model is ahead" in advice
    assert "Pool:" not in advice and "pooling beats" not in advice
