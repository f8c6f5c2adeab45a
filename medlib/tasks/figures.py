"""Figures that compare the models of an adaptation study."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from medlib.data.manifest import SPLITS, Manifest
from medlib.report.style import (
    GUIDE,
    SERIES_COLOURS,
    Plot,
    heat_map,
    most_telling,
    panels,
    short,
    styled,
)
from medlib.tasks.results import TaskResults, metric_names


@styled
def class_counts(manifest: Manifest) -> Plot:
    """Each class's images in each split, for a dataset that need have no domains."""
    targets = manifest.targets
    truth = (
        targets == 1 if manifest.multi_label else targets[:, None] == range(len(manifest.classes))
    )
    grid = np.column_stack([truth[manifest.split_rows[split]].sum(axis=0) for split in SPLITS])
    shown, rest = most_telling(-grid.sum(axis=1), "rarest")
    grid = grid[shown]
    figure, [[axis]] = panels(manifest.name, 1, 1, 0.25 * len(grid), width=4.5)
    heat_map(axis, grid, [manifest.classes[k] for k in shown], SPLITS, grid.max())
    return Plot(
        figure, f"Images of each class in each split, before a preset takes its share.{rest}"
    )


@styled
def scores(results: TaskResults, task: str | None = None) -> Plot:
    """A panel for each task, or for the one named, and a line for each model."""
    means = results.means[results.means.task == task] if task else results.means
    axes = [axis for axis in results.axes[::-1] if axis != "task"] or ["method"]
    means = means.assign(name=means[axes].astype(str).agg(", ".join, axis=1))
    height = 0.5 + 0.22 * means.name.nunique()
    figure, cells = _by(results, means, "task", height, sharey=True)
    for axis, rows in cells:
        places = np.arange(len(rows))
        axis.hlines(places, 100 * rows.low, 100 * rows.high, color=SERIES_COLOURS[0])
        axis.plot(100 * rows.score, places, "o", color=SERIES_COLOURS[0])
        axis.set_yticks(places, [short(name, 48) for name in rows.name])
        axis.set(xlabel=_score_label(rows), ylim=(len(rows) - 0.5, -0.5))
    return Plot(figure, "Test score of each model, as the mean over seeds with its 95% interval.")


@styled
def over_tasks(results: TaskResults) -> Plot:
    """Each method's mean over the tasks, the best first."""
    rows = results.means.groupby("method").groups
    found = {method: results.resampled[own].mean().estimate() for method, own in rows.items()}
    table = 100 * pd.DataFrame(found, ["mean", "low", "high"], dtype=float).T
    table = table.sort_values("mean", ascending=False)
    figure, [[axis]] = panels(results.title, 1, 1, 0.5 + 0.2 * len(table))
    axis.hlines(table.index, table.low, table.high, color=SERIES_COLOURS[0])
    axis.plot(table["mean"], table.index, "o", color=SERIES_COLOURS[0])
    axis.set(xlabel=f"{_score_label(results.means)}, mean over tasks", axisbelow=True)
    axis.invert_yaxis()
    axis.grid(True)
    return Plot(figure, "Each method's mean score over tasks and seeds, with its 95% interval.")


@styled
def scaling(results: TaskResults) -> Plot:
    """The curves behind Tables 5 and 6."""
    figure, cells = _by(results, results.means, "task", 2.6)
    for axis, rows in cells:
        _curves(axis, rows, "prompt_length", "backbone")
        lengths = rows.prompt_length.unique()
        axis.set(xscale="log", xlabel="Prompts in each block", ylabel=_score_label(rows))
        axis.set_xticks(lengths, map(str, lengths))
        axis.minorticks_off()
    _legend(figure)
    return Plot(figure, "Score against prompt length for each task. Bars are 95% intervals.")


@styled
def patients(results: TaskResults) -> Plot:
    """Seen against unseen patients as more are seen, with the longest prompts."""
    means = results.means[results.means.prompt_length == results.means.prompt_length.max()]
    fewest = means.unseen_patients[means.unseen_patients > 0].min()
    means = means[means.unseen_patients.isin([0, fewest])]
    names = np.where(means.unseen_patients > 0, f"{fewest} unseen patients", "seen patients")
    means = means.assign(scored=names, images=means.images + " training images")
    figure, cells = _by(results, means, "images", 2.6, sharey=True)
    for axis, rows in cells:
        _curves(axis, rows, "seen_patients", "scored")
        axis.set(xlabel="Patients seen in training", xticks=rows.seen_patients.unique())
    figure.axes[0].set_ylabel(_score_label(means))
    _legend(figure)
    return Plot(
        figure,
        f"Score with {means.prompt_length.iloc[0]} prompts, on seen patients' other images and on "
        "unseen patients. Bars are 95% intervals.",
    )


@styled
def gates(results: TaskResults, model: str | None = None) -> Plot | None:
    """How each GMoE model, or the one named, shares its features between the experts."""
    rows = results.gates.assign(model=gated_models(results))
    if (rows := rows[rows.model == model] if model else rows).empty:
        return None
    count, per_block = rows.model.nunique(), rows.gate.max() > 1
    figure, axes = panels(results.title, count, 1, 2.2 if per_block else 1.5, sharex=True)
    for axis, (name, own) in zip(axes.flat, rows.groupby("model", sort=False), strict=True):
        shares = np.stack([values for _, values in own.groupby("gate").share])
        if per_block:
            names = [*map(str, range(1, len(shares))), "output"]
            axis.boxplot(shares.T, tick_labels=names, whis=(0, 100))
            axis.axhline(0.5, **GUIDE)
        else:
            axis.hist(shares[0], bins=40, color=SERIES_COLOURS[0])
            axis.axvline(0.5, **GUIDE)
        axis.set(title=short(name, 90), ylabel="First expert's share" if per_block else "Features")
    axes[-1, 0].set_xlabel("Gate after block" if per_block else "First expert's share")
    return Plot(
        figure,
        "Learned gates, over features and seeds, averaged over the test images. Every gate starts "
        "at the dashed line, an even share.",
    )


def gated_models(results: TaskResults) -> pd.Series:
    return results.gates.task.astype(str) + ": " + results.gates.backbone.astype(str)


@styled
def learning_curves(results: TaskResults) -> Plot:
    means = results.means[[not any(o.blend for o in own) for own in results.outcomes]]
    figure, cells = _by(results, means, "method", 1.5, columns=4, sharex=True, sharey=True)
    for axis, rows in cells:
        for outcome in results.outcomes[rows.index[0]]:
            history = pd.DataFrame(outcome.record.history, dtype=float)
            epochs, kept = history.index + 1, outcome.record.kept_epoch
            axis.plot(epochs, history.loss, c=SERIES_COLOURS[1], lw=1, label="training loss")
            validation = history.validation_score
            axis.plot(epochs, validation, c=SERIES_COLOURS[0], lw=1, label="validation score")
            axis.plot(kept, validation[kept - 1], "o", c=SERIES_COLOURS[0], label="kept")
        axis.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    figure.axes[0].set_ylim(bottom=0)
    is_staged = any(entry.first.recipe.keeps_last for entry in results.entries)
    for axis in figure.axes[-4:]:
        axis.set_xlabel("Stage" if is_staged else "Epoch")
        axis.tick_params(labelbottom=True)
    _legend(figure)
    caption = "Training of each method at its chosen learning rate, a line for each seed."
    staged = " A search cuts each training into equal stages, and scores only the last."
    return Plot(figure, caption + staged if is_staged else caption)


def _by(
    results: TaskResults,
    table: pd.DataFrame,
    by: str,
    height: float,
    columns: int = 3,
    **share: bool,
) -> tuple[Figure, Iterator[tuple[Axes, pd.DataFrame]]]:
    groups = table.groupby(by, sort=False)
    columns = min(columns, len(groups))
    figure, axes = panels(results.title, math.ceil(len(groups) / columns), columns, height, **share)
    for spare in axes.flat[len(groups) :]:
        spare.remove()
    for axis, (name, _) in zip(figure.axes, groups, strict=True):
        axis.set(title=short(str(name), 30), axisbelow=True)
        axis.grid(True)
    return figure, zip(figure.axes, (rows for _, rows in groups), strict=True)


def _curves(axis: Axes, table: pd.DataFrame, x: str, line: str) -> None:
    lines = table.groupby(line, sort=False)
    for number, (name, rows) in enumerate(lines):
        colour, marker = SERIES_COLOURS[number], "os"[number % 2]
        points = axis.plot(
            rows[x], 100 * rows.score, marker=marker, c=colour, label=short(name, 50)
        )
        bars = axis.vlines(rows[x], 100 * rows.low, 100 * rows.high, color=colour, alpha=0.6)
        # Side by side, so that one line's intervals do not hide another's.
        inches = (number - (len(lines) - 1) / 2) / 16
        aside = ScaledTranslation(inches, 0, axis.figure.dpi_scale_trans)
        for artist in *points, bars:
            artist.set_transform(axis.transData + aside)


def _legend(figure: Figure) -> None:
    drawn = (zip(*axis.get_legend_handles_labels(), strict=True) for axis in figure.axes)
    handles = {label: handle for pairs in drawn for handle, label in pairs}
    figure.legend(handles.values(), list(handles), loc="outside lower center", ncols=3)


def _score_label(rows: pd.DataFrame) -> str:
    return f"Test {metric_names(rows)} (%)"
