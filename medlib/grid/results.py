"""The tables of a finished grid study. Figures are drawn from these alone."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pandas as pd

from medlib.errors import listing
from medlib.grid.plan import POOLED, Design
from medlib.grid.scores import ALL_CELLS, SCORES, GridScores
from medlib.report.intervals import Draws, Estimate
from medlib.report.results import Results, Table, rows_where, seed_notes, with_interval, with_spread


@dataclass(frozen=True, repr=False)
class GridResults(Results):
    """Scores run from 0 to 1. A difference is `leader`'s score minus `model`'s.

    The five tables of averages give `mean`, its `sd` over seeds and its 95% interval from `low`
    to `high`. `gaps` has the rows of `scores` that they leave out or that blank them, and why.
    `auc_changes` is each level's area minus the lowest level's.
    """

    class_count: int
    x_labels: dict[str, str]
    gaps: pd.DataFrame
    accuracy: pd.DataFrame
    differences: pd.DataFrame
    auc: pd.DataFrame
    auc_differences: pd.DataFrame
    auc_changes: pd.DataFrame
    cells: pd.DataFrame

    def caveats(self) -> list[Table]:
        caption = "These trials are in no average. gaps.csv lists each of them."
        return [*super().caveats(), Table(self.gap_counts(), caption)]

    def summary(self) -> Table:
        # Where no image is removed, no cell is out of distribution.
        metrics = ["id_accuracy", *["ood_accuracy"] * bool(self.auc.ood_level.any())]
        auc, leads = (
            rows_where(table, view=ALL_CELLS, metric=metrics)
            for table in (self.auc, self.auc_differences)
        )
        cells = pd.concat(
            [
                auc.assign(text=list(map(with_spread, auc["mean"], auc.sd, strict=True))),
                leads.assign(
                    model=lead_names(leads),
                    text=list(
                        map(with_interval, leads["mean"], leads.low, leads.high, strict=True)
                    ),
                ),
            ]
        )
        cells["score"] = cells.metric.map({"ood_accuracy": "OOD", "id_accuracy": "ID"})
        index = [*(["series"] if len(self.x_labels) > 1 else []), "score", "ood_level"]
        table = cells.pivot(index=index, columns="model", values="text")[cells.model.unique()]
        spread, caveat = seed_notes(self.seeds)
        caption = f"Area under the accuracy curve (%){spread}"
        if (auc.points < auc.series.map(self.accuracy.groupby("series").x.nunique())).any():
            caption += " Amounts of data that were too small to train are left out of it."
        if len(leads):
            caption += f" Leads have paired 95% intervals.{caveat}"
        return Table(table.rename_axis(columns=None).reset_index(), caption)

    def gap_counts(self) -> pd.DataFrame:
        """For each reason and model: how many trials, in which cells, and any recall they have."""
        cells = self.gaps.assign(cell=self.gaps.held_label + " / " + self.gaps.held_domain)
        return cells.groupby(["gap", "model"], as_index=False).agg(
            trials=("cell", "size"),
            cells=("cell", lambda names: listing(list(names.unique()), 6, "; ")),
            mean_ood_accuracy=("ood_accuracy", "mean"),
        )


def summarise(title: str, design: Design, scores: GridScores, runs: pd.DataFrame) -> GridResults:
    amounts = pd.DataFrame([{"series": a.series, "x": a.x, **a.columns} for a in design.amounts])
    series = amounts[["series"]].drop_duplicates()
    # (series, amounts, levels, views, metrics)
    included = np.stack(
        [(scores.defined.T & (amounts.series == s).to_numpy()).T for s in series.series]
    )
    areas = np.apply_along_axis(
        lambda mask: area_weights(amounts.x.to_numpy(float), mask), 1, included
    )
    levels = pd.DataFrame({"ood_level": design.ood_levels})
    views_and_metrics = _crossed(
        [pd.DataFrame({"view": scores.parts}), pd.DataFrame({"metric": SCORES})]
    )

    models, pairs = (
        list(design.models),
        pd.DataFrame(design.comparisons, columns=["leader", "model"]),
    )
    leaders, rivals = ([models.index(name) for name in pairs[side]] for side in pairs)

    def means(points: pd.DataFrame, draws: Draws) -> pd.DataFrame:
        axes = [points, levels, pd.DataFrame({"model": models}), views_and_metrics]
        return _long(axes, draws.estimate(), draws.by_seed)

    def leads(points: pd.DataFrame, draws: Draws) -> pd.DataFrame:
        by_model = Draws(np.moveaxis(draws.values, 2, 0), np.moveaxis(draws.sizes, 2, 0))
        found = Estimate(*(np.moveaxis(part, 0, 2) for part in by_model.leads(leaders, rivals)))
        by_seed = draws.by_seed[:, :, leaders] - draws.by_seed[:, :, rivals]
        return _long([points, levels, pairs, views_and_metrics], found, by_seed)

    points = _crossed([series, levels, views_and_metrics])
    points["points"] = included.sum(axis=1).ravel()
    under_curves = Draws(_areas(areas, scores.draws.values), _areas(areas, scores.draws.sizes))
    return GridResults(
        title,
        runs,
        scores.rows.drop(columns="gap").round(7),
        len(design.manifest.classes),
        {amount.series: amount.x_label for amount in design.amounts},
        scores.rows[scores.rows.gap != ""],
        means(amounts, scores.draws),
        leads(amounts, scores.draws),
        means(series, under_curves).merge(points),
        leads(series, under_curves).merge(points),
        means(series, under_curves - under_curves[:, :1]),
        scores.cells,
    )


def lead_names(differences: pd.DataFrame) -> list[str]:
    """A leader that goes unnamed is the pooled model."""
    return [
        f"lead over {model}" if leader == POOLED else f"{leader} over {model}"
        for leader, model in zip(differences.leader, differences.model, strict=True)
    ]


def area_weights(x: np.ndarray, included: np.ndarray) -> np.ndarray:
    """The trapezoid rule's weights over ascending `x`, divided by the span so 1 is perfect."""
    points, weights = x[included], np.zeros(len(x))
    if len(points) and np.ptp(points):
        weights[included] = np.trapezoid(np.eye(len(points)), points) / np.ptp(points)
    elif len(points):
        weights[included] = 1 / len(points)
    return weights


def _areas(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(amounts, levels, models, views, metrics, ...) to the same with series for amounts."""
    weights = np.expand_dims(weights, (3, *range(6, values.ndim + 1)))
    # Points that are left out may be blank, and even a weight of 0 would spread that.
    sums = [np.where(own > 0, own * values, 0).sum(axis=0) for own in weights]
    return np.where(weights.any(axis=1), sums, np.nan)


def _crossed(axes: list[pd.DataFrame]) -> pd.DataFrame:
    return reduce(partial(pd.merge, how="cross"), axes)


def _long(axes: list[pd.DataFrame], found: Estimate, by_seed: np.ndarray) -> pd.DataFrame:
    seeds, by_seed = by_seed.shape[-1], by_seed.astype(float)
    mean, low, high = (part.astype(float) for part in found)
    # Rounding hides the float32 noise that would make a perfect score 1.0000001.
    return _crossed(axes).assign(
        mean=mean.ravel().round(5),
        sd=by_seed.std(axis=-1, ddof=1).ravel().round(5) if seeds > 1 else np.nan,
        low=low.ravel().round(5),
        high=high.ravel().round(5),
        seeds=seeds,
    )
