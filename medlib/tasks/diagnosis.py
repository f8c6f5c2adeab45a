"""A close look at one chosen model: where it errs, and how far to trust its probabilities."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy.special import expit

from medlib import metrics
from medlib.data.manifest import LABEL_SEPARATOR
from medlib.report.results import Table, with_interval
from medlib.report.scorer import Scorer
from medlib.report.style import (
    GUIDE,
    SERIES_COLOURS,
    Plot,
    heat_map,
    panels,
    picture,
    short,
    styled,
)
from medlib.tasks.results import Outcome, TaskResults

CALIBRATION_BINS, ERRORS_SHOWN = 10, 12
# For the rivals that are behind the chosen one, level with it and ahead of it.
OF_METHODS = (
    "It is clearly better than",
    "There is no clear difference from",
    "On test it is clearly worse than",
)
OF_MODELS = (
    "On test the saved model is ahead of the one trained here with",
    "It cannot be told from the one trained here with",
    "It is behind the one trained here with",
)
Made = TypeVar("Made")


def of_best(make: Callable[..., Made]) -> Callable[..., Made | None]:
    """Lets an exhibit of one model take a study's results, and use the model that they choose."""

    @wraps(make)
    def from_results(results: TaskResults, **options: Any) -> Made | None:
        best = results.best()
        return make(best, **options) if best else None

    return from_results


def verdict(results: TaskResults) -> str | None:
    if not (best := results.best()):
        return None
    chosen = list(results.entries).index(best.entry)
    table = results.leads(["task"], lambda rows: chosen, chosen=True)
    row, others = table.loc[chosen], table.drop(chosen)
    choice = f"Validation chose {row.method}."
    if np.isnan(row.validation_score):
        choice = (
            f"Validation is too small to choose by, so the smallest model, {row.method}, stands."
        )
    text = (
        f"{choice} Its test {row.metric.replace('_', ' ')} (%) is "
        f"{with_interval(row.score, row.low, row.high) or 'undefined'}, and its seed "
        f"{best.run.seed} is saved as the model."
    )
    if np.isnan(row.low):
        return f"{text} There are too few test patients to compare methods."
    sides = others.lead_high < 0, others.lead_low * others.lead_high <= 0, others.lead_low > 0
    for phrase, which in zip(OF_METHODS if results.seeds > 1 else OF_MODELS, sides, strict=True):
        if which.any():
            text += f" {phrase} {', '.join(others.method[which])}."
    if results.seeds < 2 and len(others):
        text += " One seed cannot say which method is better: that takes three or more."
    return text


@styled
def model_inputs(title: str, copies: np.ndarray, labels: list[str]) -> Plot:
    """`copies` is (as scored and then augmented, images, side, side, channels) in [0, 1]."""
    figure, axes = panels(title, len(copies), len(labels), min(1.6, 6.8 / len(labels)))
    for (copy, image), axis in np.ndenumerate(axes):
        picture(axis, copies[copy, image].clip(0, 1))
        axis.set_title("" if copy else short(labels[image], 16), size=8)
        if image == 0:
            axis.set_ylabel("in training" if copy else "as scored", size=8)
    return Plot(
        figure,
        f"What the model sees at {copies.shape[2]} px, before its backbone's normalisation. Check "
        "that the finding is still visible, and that each training copy could be a real image.",
    )


@of_best
@styled
def confusion(best: Outcome) -> Plot:
    classes, (calls, truth) = _classes(best), metrics.decisions(best.logits, best.targets)
    if best.targets.ndim == 2:
        across: tuple[str, ...] = "found", "missed", "false alarm", "rightly absent"
        absent = best.targets == 0
        sides = calls & truth, ~calls & truth, calls & absent, ~calls & absent
        counts = np.column_stack([side.sum(axis=0) for side in sides])
    else:
        across, counts = classes, truth.T.astype(int) @ calls
    figure, [[axis]] = panels(_title(best), 1, 1, 1 + 0.3 * len(classes), 3.5 + 0.4 * len(across))
    heat_map(axis, counts, classes, across, counts.max())
    axis.set(xlabel="Predicted", ylabel="True class")
    return Plot(figure, "Test images by their true class and the model's answer.")


@of_best
@styled
def calibration(best: Outcome) -> Plot:
    table = calibration_bins(best.logits, best.targets, best.assumes_even_classes)
    error = np.average(abs(table.confidence - table.right), weights=table.weight)
    weighed = " Classes weigh alike, as the model assumes." if best.assumes_even_classes else ""
    figure, [[curve, sizes]] = panels(_title(best), 1, 2, 2.5, sharex=True)
    curve.plot([0, 100], [0, 100], **GUIDE)
    curve.plot(100 * table.confidence, 100 * table.right, "o-", color=SERIES_COLOURS[0])
    curve.set(xlabel="Confidence (%)", ylabel="Answers that are right (%)")
    middles = 100 * (table.index + 0.5) / CALIBRATION_BINS
    sizes.bar(middles, table.answers, 90 / CALIBRATION_BINS, color=SERIES_COLOURS[0])
    sizes.set(xlabel="Confidence (%)", ylabel="Answers")
    return Plot(
        figure,
        "Below the dashed line the model is surer than it should be. Its expected calibration "
        f"error is {100 * error:.1f} points.{weighed}",
    )


def calibration_bins(logits: np.ndarray, targets: np.ndarray, evenly: bool = False) -> pd.DataFrame:
    """With several labels an image, each label is an answer of its own."""
    calls, truth = metrics.decisions(logits, targets)
    chances = metrics.probabilities(logits, targets.ndim == 2)
    weights = metrics.even_weights(targets) if evenly else np.ones(targets.shape)
    if targets.ndim == 2:
        known = (targets >= 0) & (weights > 0)
        confidence, right = np.maximum(chances, 1 - chances)[known], (calls == truth)[known]
        weights = weights[known]
    else:
        confidence, right = chances[calls], truth[calls]
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    answers = pd.DataFrame({"confidence": confidence, "right": right})
    totals = pd.Series(weights).groupby(bins)
    means = answers.mul(weights, axis=0).groupby(bins).sum().div(totals.sum(), axis=0)
    return means.assign(answers=totals.size(), weight=totals.sum())


def errors(best: Outcome) -> pd.DataFrame:
    """Every wrong test image, the most confident mistake first."""
    manifest, classes = best.entry.task.manifest, np.array(_classes(best))
    calls, truth = metrics.decisions(best.logits, best.targets)
    chances = metrics.probabilities(best.logits, manifest.multi_label)
    wrong = (calls != truth) & (best.targets >= 0) if manifest.multi_label else calls & ~truth
    table = manifest.rows.loc[best.entry.scored, ["path", "position", "label"]].assign(
        predicted=[LABEL_SEPARATOR.join(classes[row]) for row in calls],
        confidence=(np.where(calls, chances, 1 - chances) * wrong).max(axis=1),
    )
    return table[wrong.any(axis=1)].sort_values("confidence", ascending=False)


@of_best
@styled
def worst_errors(best: Outcome) -> Plot | None:
    worst = errors(best).head(ERRORS_SHOWN)
    if worst.empty:
        return None
    pixels = np.load(best.entry.task.manifest.pixels, mmap_mode="r")
    figure, axes = panels(_title(best), (len(worst) + 5) // 6, 6, 1.55)
    for axis, row in zip(axes.flat, worst.itertuples(), strict=False):
        picture(axis, pixels[row.position] / 255)
        truth, call = (short(name or "none", 14) for name in (row.label, row.predicted))
        axis.set_title(f"is {truth}\nsaid {call}\n{row.confidence:.0%} sure", size=7)
    for axis in axes.flat[len(worst) :]:
        axis.set_axis_off()
    return Plot(figure, "The most confident mistakes. Some may be wrong labels. See errors.csv.")


@of_best
def by_domain(best: Outcome) -> Table | None:
    task, logits = best.entry.task, best.logits
    domains = task.manifest.rows.domain.to_numpy()[best.entry.scored]
    if len(set(domains)) < 2:
        return None
    scorer, rows = scorer_of(best), []
    for domain in sorted(set(domains)):
        inside = domains == domain
        rows.append({"domain": domain, "images": inside.sum()})
        for metric in task.metric, "balanced_accuracy":
            draws = scorer.within(inside).score(metric, [logits[inside]])
            rows[-1][metric.replace("_", " ")] = with_interval(*draws.estimate())
    return Table(
        pd.DataFrame(rows), f"Test scores (%) by domain, with 95% intervals. {_title(best)}."
    )


@of_best
def operating_point(best: Outcome, positive: str | None = None) -> Table | None:
    """One class against the rest, also at the threshold that does best on validation.

    Only the user knows which class is the finding. Of two, without `positive`, each has its recall.
    """
    classes, multi_label = _classes(best), best.targets.ndim == 2
    if not positive and (len(classes) != 2 or multi_label):
        return None
    k = classes.index(positive or classes[1])
    headers = ["sensitivity", "specificity"]
    if not positive:
        headers = [f"recall of {name}" for name in classes[::-1]]
    evidence, truth = _against_the_rest(best.logits, best.targets, k)
    calls, _ = metrics.decisions(best.logits, best.targets)
    usual = 0.0 if len(classes) == 2 or multi_label else np.nan
    rules = {"the likeliest class": (usual, calls[:, k])}

    examples = best.run.selection.validation.examples()
    logits = best.logits_of("validation")[examples.scored()]
    seen, seen_truth = _against_the_rest(logits, examples.targets[examples.scored()], k)
    if {0, 1} <= set(seen_truth):
        threshold = best_threshold(seen[seen_truth >= 0], seen_truth[seen_truth >= 0] == 1)
        rules["chosen on validation"] = threshold, evidence > threshold

    scorer = replace(scorer_of(best), targets=truth, class_count=2).within(truth >= 0)
    rows = []
    for rule, (threshold, called) in rules.items():
        recalls = scorer.recalls([np.eye(2)[called[truth >= 0].astype(int)]])
        texts = [with_interval(*recalls[side].estimate()) for side in (1, 0)]
        rows.append([rule, round(expit(threshold), 4), *texts])
    return Table(
        pd.DataFrame(rows, columns=["rule", "threshold", *headers]),
        f"On test, {classes[k]} against the rest. It is called when its probability is over the "
        f"threshold (%, with 95% intervals). {_title(best)}.",
    )


def _against_the_rest(
    logits: np.ndarray, targets: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The log odds of class k, and 1 where it is true, 0 where not and -1 where uncertain."""
    truth = targets[:, k] if targets.ndim == 2 else targets == k
    return metrics.log_odds(logits, targets.ndim == 2)[:, k], truth.astype(int)


def best_threshold(evidence: np.ndarray, positive: np.ndarray) -> float:
    """Youden's: midway between two values, and in a tie the nearest to even odds."""
    values = np.unique(evidence)
    cuts = np.append((values[1:] + values[:-1]) / 2, 0.0)
    cuts = cuts[np.argsort(abs(cuts))]
    missed, cleared = (
        np.sort(evidence[side]).searchsorted(cuts, "right") / side.sum()
        for side in (positive, ~positive)
    )
    return float(cuts[np.argmax((cleared - missed).round(12))])


def scorer_of(best: Outcome) -> Scorer:
    units = best.entry.task.manifest.units[best.entry.scored]
    return Scorer.of(best.targets, units, len(_classes(best)))


def _classes(best: Outcome) -> tuple[str, ...]:
    return best.run.selection.classes


def _title(best: Outcome) -> str:
    if best.blend:
        return f"{best.entry.task.name}, the saved model"
    return f"{best.entry}, seed {best.run.seed}"
