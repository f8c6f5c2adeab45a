"""How much of a held-out cell each model recovers, and what the guard decided."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from medlib.grid.curves import model_style
from medlib.grid.plan import ADDITIVE, BALANCED, FILLERS, LABELLED, POOLED, RIVALS, UNLABELLED, Plan
from medlib.grid.remedies import TRADED
from medlib.grid.results import GridResults
from medlib.grid.scores import ALL_CELLS
from medlib.report.results import Table, rows_where, seed_notes, with_interval
from medlib.report.style import CHANCE, GUIDE, Plot, panels, short, styled
from medlib.report.tables import wide
from medlib.store import Record, best_on_validation

CEILING = "the cell labelled"
RECALL, DOMAIN = "ood_accuracy", "domain_accuracy"
GUARD = ["model", "series", "x", "held_label", "held_domain", "seed", "step", "evidence", "purity"]


@dataclass(frozen=True, repr=False)
class RecoveryResults(GridResults):
    """`guard` has, for each trial at level 100, the last step that was trusted for its cell."""

    guard: pd.DataFrame


def guard_table(plan: Plan, records: dict[str, Record]) -> pd.DataFrame:
    manifest, rows = plan.design.manifest, []
    for (model, amount, level, seed, cell), parts in plan.trials.items():
        is_filled = model in FILLERS and level == 100 and parts
        run = best_on_validation(parts[0], records) if is_filled else None
        for report in records[run.key].diagnostics["cells"] if run else ():
            if (report["label"], report["domain"]) == divmod(cell, len(manifest.domains)):
                place = model, amount.series, amount.x, *manifest.cell_names(cell), seed
                rows.append((*place, *(report[name] for name in GUARD[6:])))
    return pd.DataFrame(rows, columns=GUARD).astype({"evidence": float, "purity": float}).round(3)


def models(results: GridResults) -> Table:
    """Every model that has no label of the cell, with all of the class among the unlabelled."""
    scores = _scores(results, view=ALL_CELLS, metric=list(TRADED))
    table = _estimates(scores[~scores.model.isin(LABELLED)], ["model"], "metric").rename(
        columns=TRADED
    )
    gains = _at_end(results, results.differences, model=POOLED, view=ALL_CELLS, metric=DOMAIN)
    table["Its gain over pooled"] = table.model.map(_texts(gains.set_index("leader"))).fillna("")
    return Table(table, f"Recall (%), as a mean over held-out cells. {_source(results)}")


def by_class(results: GridResults) -> Table:
    scores = _scores(results, metric=RECALL, model=[POOLED, ADDITIVE, UNLABELLED, CEILING])
    table = _estimates(scores[scores.view != ALL_CELLS], ["view"], "model")
    caption = f"Held-out recall (%) of each class. {_source(results)}"
    return Table(table.rename(columns={"view": "class"}), caption)


@styled
def classes_recovered(results: GridResults) -> Plot:
    shown = [POOLED, UNLABELLED, CEILING]
    scores = _scores(results, metric=RECALL, model=shown)
    scores = scores[scores.view != ALL_CELLS]
    classes = list(scores.view.unique())
    figure, [[axis]] = panels(results.title, 1, 1, 0.9 + 0.4 * len(classes))
    for model, rows in scores.groupby("model", sort=False):
        places = rows.view.map(classes.index) + 0.22 * (shown.index(model) - 1)
        style = {"color": "0.45", "marker": "s"} if model == CEILING else model_style(model)
        axis.hlines(places, 100 * rows.low, 100 * rows.high, color=style["color"])
        axis.plot(100 * rows["mean"], places, linestyle="", label=model, **style)
    axis.axvline(100 / results.class_count, **CHANCE)
    axis.set_yticks(range(len(classes)), map(short, classes))
    axis.set(xlabel="Held-out recall (%)", xlim=(-2, 102), ylim=(len(classes) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=4)
    return Plot(figure, "Each class's held-out recall, with 95% intervals. The line is chance.")


def against_rivals(results: GridResults) -> Table | None:
    leads = _at_end(results, results.differences, leader=UNLABELLED, view=ALL_CELLS)
    if leads.empty:
        return None
    table = _estimates(rows_where(leads, metric=[RECALL, DOMAIN]), ["model"], "metric")
    caption = f"The lead of {UNLABELLED} in points, paired. {_source(results)}"
    return Table(table.rename(columns=TRADED | {"model": "over"}), caption)


def when_scarce(results: RecoveryResults) -> Table | None:
    """What happens as the class disappears from the unlabelled images."""
    every = list(results.x_labels)
    leads = _at_end(results, results.differences, series=every, model=POOLED, view=ALL_CELLS)
    leads = rows_where(leads, leader=[UNLABELLED, *RIVALS], metric=[DOMAIN, "id_same_domain"])
    if leads.empty:
        return None
    table = _estimates(leads, ["leader", "series"], "metric").rename(columns=TRADED)
    steps = rows_where(results.guard, model=UNLABELLED, x=results.accuracy.x.max())
    found = (steps.step == "moved").groupby(steps.series).agg(lambda s: f"{s.sum()} of {len(s)}")
    table["Cluster found"] = table.series.map(found).where(table.leader == UNLABELLED).fillna("")
    table = table.sort_values("leader", kind="stable")
    return Table(
        table.rename(columns={"leader": "model", "series": "unlabelled images keep"}),
        f"Gains over the pooled model in points, paired. {_source(results)}",
    )


@styled
def labels_worth(results: GridResults) -> Plot | None:
    """The method beside a pooled head that is given a few labels of the cell."""
    scores = _scores(results, view=ALL_CELLS, metric=[RECALL, DOMAIN]).set_index("metric")
    if len(curve := _label_counts(results)) < 2 or UNLABELLED not in set(scores.model):
        return None
    figure, [axes] = panels(results.title, 1, 2, 2.4)
    for axis, metric in zip(axes, (RECALL, DOMAIN), strict=True):
        own = 100 * scores.loc[metric].set_index("model")[["mean", "low", "high"]]
        line, places = own.loc[curve.index], np.log1p(curve.to_numpy())
        axis.plot(places, line["mean"], color="0.25", marker="o", label=f"{BALANCED}, with labels")
        axis.fill_between(places, line.low, line.high, color="0.25", alpha=0.15, linewidth=0)
        for model in own.index.intersection([ADDITIVE, UNLABELLED]):
            axis.axhline(own["mean"][model], color=model_style(model)["color"], label=model)
        if CEILING in own.index:
            axis.axhline(own["mean"][CEILING], label=CEILING, **GUIDE)
        axis.set_xticks(places, map(str, curve))
        axis.set(title=f"{TRADED[metric]} (%)", xlabel="Labels of the cell, at most")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    recall, domain = (worth_in_labels(results, metric) for metric in (RECALL, DOMAIN))
    return Plot(
        figure,
        f"With no label of the cell, {UNLABELLED} does as well as {recall} labels in its recall, "
        f"and {domain} in the whole domain's. The band is a 95% interval.",
    )


def worth_in_labels(results: GridResults, metric: str) -> str:
    """Where the labelled curve first reaches the method, interpolated on a log scale."""
    means = _scores(results, view=ALL_CELLS, metric=metric).set_index("model")["mean"]
    counts = _label_counts(results)
    curve, ours = means[counts.index].to_numpy(), means[UNLABELLED]
    if not (curve >= ours).any():
        return f"over {counts.max()}"
    if not (first := int((curve >= ours).argmax())):
        return f"{counts.min()} or fewer" if counts.min() else "0"
    pair = slice(first - 1, first + 1)
    return f"about {np.expm1(np.interp(ours, curve[pair], np.log1p(counts.iloc[pair]))):.0f}"


def _label_counts(results: GridResults) -> pd.Series:
    counts = pd.Series({BALANCED: 0} | {name: one.labels for name, one in LABELLED.items()})
    return counts[counts.index.isin(results.accuracy.model)]


def _at_end(results: GridResults, table: pd.DataFrame, **where: object) -> pd.DataFrame:
    """At the highest level, with the most images, and by default of the first series."""
    end = {"x": table.x.max(), "ood_level": table.ood_level.max()}
    return rows_where(table, **{"series": next(iter(results.x_labels))} | end | where)


def _scores(results: GridResults, **where: object) -> pd.DataFrame:
    """Each model's, and then the pooled model's at level 0 as the ceiling."""
    table = results.accuracy
    ceiling = _at_end(results, table, ood_level=0, model=POOLED).assign(model=CEILING)
    return rows_where(pd.concat([_at_end(results, table), ceiling]), **where)


def _texts(table: pd.DataFrame) -> pd.Series:
    texts = map(with_interval, table["mean"], table.low, table.high, strict=True)
    return pd.Series(texts, table.index, str)


def _estimates(table: pd.DataFrame, rows: list[str], columns: str) -> pd.DataFrame:
    table = table.reset_index(drop=True)
    return wide(table.assign(text=_texts(table)), rows, columns)


def _source(results: GridResults) -> str:
    level, caveat = results.accuracy.ood_level.max(), seed_notes(results.seeds)[1]
    return f"At OOD level {level:g}, with 95% intervals.{caveat} {results.title}."
