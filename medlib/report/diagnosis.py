"""A close look at one chosen model: where it errs, and how far to trust its probabilities."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from medlib import metrics
from medlib.data.manifest import LABEL_SEPARATOR
from medlib.report import bootstrap
from medlib.report.grids import heat_map
from medlib.report.results import Table, with_interval
from medlib.report.style import GUIDE, SERIES_COLOURS, Plot, panels, picture, short, styled
from medlib.report.task_results import Outcome, TaskResults

CALIBRATION_BINS, ERRORS_SHOWN = 10, 12
NEGATIVE_NAME = r"0$|no\b|no[_nt]|normal|neg|benign|healthy|uninfected|control|absent|false"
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
    table = results.leads(["task"], lambda rows: chosen)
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
    for phrase, which in {
        "It is clearly better than": others.lead_high < 0,
        "There is no clear difference from": (others.lead_low <= 0) & (others.lead_high >= 0),
        "On test it is clearly worse than": others.lead_low > 0,
    }.items():
        text += f" {phrase} {', '.join(others.method[which])}." * bool(which.any())
    return text


@styled
def model_inputs(title: str, views: np.ndarray, labels: list[str]) -> Plot:
    """`views` is (as scored and then augmented, images, side, side, channels) in [0, 1]."""
    figure, axes = panels(title, len(views), len(labels), min(1.6, 6.8 / len(labels)))
    for (view, image), axis in np.ndenumerate(axes):
        picture(axis, views[view, image].clip(0, 1))
        axis.set_title(short(labels[image], 16) * (view == 0), size=8)
        axis.set_ylabel(("in training" if view else "as scored") * (image == 0), size=8)
    return Plot(
        figure,
        f"What the model sees at {views.shape[2]} px, before its backbone's normalisation. Check "
        "that the finding is still visible, and that each training view could be a real image.",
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
    table = calibration_bins(best.logits, best.targets)
    error = np.average(abs(table.confidence - table.right), weights=table.answers)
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
        f"error is {100 * error:.1f} points.",
    )


def calibration_bins(logits: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
    """With several labels an image, each label is an answer of its own."""
    calls, truth = metrics.decisions(logits, targets)
    chances = metrics.probabilities(logits, targets.ndim == 2)
    if targets.ndim == 2:
        known = targets >= 0
        confidence, right = np.maximum(chances, 1 - chances)[known], (calls == truth)[known]
    else:
        confidence, right = chances[calls], truth[calls]
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    groups = pd.DataFrame({"confidence": confidence, "right": right}).groupby(bins)
    return groups.mean().assign(answers=groups.size())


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
    task, logits, targets = best.entry.task, best.logits, best.targets
    domains = task.manifest.rows.domain.to_numpy()[best.entry.scored]
    if len(set(domains)) < 2:
        return None
    weights, rows = _weights(best), []
    for domain in sorted(set(domains)):
        inside = domains == domain
        rows.append({"domain": domain, "images": inside.sum()})
        for metric in task.metric, "balanced_accuracy":
            draws = metrics.METRICS[metric](logits[inside], targets[inside], weights[:, inside])
            rows[-1][metric.replace("_", " ")] = with_interval(*bootstrap.estimate(draws))
    return Table(
        pd.DataFrame(rows), f"Test scores (%) by domain, with 95% intervals. {_title(best)}."
    )


@of_best
def operating_point(best: Outcome, positive: str | None = None) -> Table | None:
    """For two classes: the threshold with the best sensitivity plus specificity on validation."""
    classes, examples = _classes(best), best.run.selection.validation.examples()
    validation = examples.targets[examples.scored()]
    if len(classes) != 2 or validation.ndim == 2 or len(set(validation)) < 2:
        return None
    healthy = [bool(re.match(NEGATIVE_NAME, name.casefold())) for name in classes]
    k = classes.index(positive) if positive else int(healthy != [False, True])
    evidence = metrics.log_odds(best.store.logits(best.run.key, "validation"), False)[
        examples.scored(), k
    ]
    chosen, rows = best_threshold(evidence, validation == k), []
    tested, sick, weights = (
        metrics.log_odds(best.logits, False)[:, k],
        best.targets == k,
        _weights(best),
    )
    for rule, threshold in ("the likelier class", 0.0), ("chosen on validation", chosen):
        calls = np.eye(2)[(tested > threshold).astype(int)]
        specificity, sensitivity = metrics.recalls(calls, sick.astype(int), weights).T
        rows.append(
            {"rule": rule, "threshold": round(1 / (1 + np.exp(-threshold)), 4)}
            | {
                name: with_interval(*bootstrap.estimate(draws))
                for name, draws in (("sensitivity", sensitivity), ("specificity", specificity))
            }
        )
    return Table(
        pd.DataFrame(rows),
        f"On test, calling {classes[k]} when its probability is over the threshold (%, with 95% "
        f"intervals). {_title(best)}.",
    )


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


def _weights(best: Outcome) -> np.ndarray:
    units = best.entry.task.manifest.units[best.entry.scored]
    return bootstrap.image_weights(units, np.zeros(len(units)))


def _classes(best: Outcome) -> tuple[str, ...]:
    return best.run.selection.classes


def _title(best: Outcome) -> str:
    return f"{best.entry}, seed {best.run.seed}"
