"""What a way of training gains on a held-out cell, and what that costs the cell's domain."""

import numpy as np
import pandas as pd

from medlib.grid.curves import model_style
from medlib.grid.figures import amounts_of
from medlib.grid.plan import CORRECTED, MATCHED, POOLED, SPECIALIZED
from medlib.grid.results import GridResults
from medlib.grid.scores import ALL_CELLS
from medlib.report.results import Table, rows_where, seed_notes, with_interval, with_spread
from medlib.report.style import CHANCE, Plot, panels, styled

TRADED = {
    "ood_accuracy": "Held-out recall",
    "id_same_domain": "Its domain's other classes",
    "domain_accuracy": "The whole domain",
}
RECALL_FACTOR, MOST_LOST = 2, 0.01


@styled
def trade_off(results: GridResults) -> Plot:
    """At the highest OOD level, averaged over the amounts of data."""
    table = _overall(results.auc, results.auc.ood_level.max())
    several = table.series.nunique() > 1
    table = table.assign(name=table.series + ": " + table.model if several else table.model)
    names = list(table.name.unique())
    figure, [axes] = panels(results.title, 1, 3, 0.6 + 0.24 * len(names), sharey=True)
    for axis, (metric, title) in zip(axes, TRADED.items(), strict=True):
        for place, row in enumerate(table[table.metric == metric].itertuples()):
            style = model_style(row.model)
            axis.hlines(place, 100 * row.low, 100 * row.high, color=style["color"])
            axis.plot(100 * row.mean, place, **style)
        axis.set(title=title, xlabel="Mean recall (%)", axisbelow=True)
        axis.grid(True)
    axes[0].axvline(100 / results.class_count, **CHANCE)
    axes[0].set_yticks(range(len(names)), names)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    return Plot(
        figure,
        f"At OOD level {table.ood_level.max():g}: recall of the held-out cell, of the other "
        "classes in its domain, and of all of them, with 95% intervals. The dotted line is chance.",
    )


def gains(results: GridResults) -> Table | None:
    leads = results.auc_differences
    if leads.empty:
        return None
    level = leads.ood_level.max()
    table = rows_where(_overall(leads, level), metric=list(TRADED))
    table = table.assign(metric=table.metric.map(TRADED))
    if level and 0 in set(leads.ood_level):
        whole = _overall(leads, 0).query("metric == 'id_accuracy'")
        table = pd.concat([table, whole.assign(metric="At level 0")])
    table["text"] = list(map(with_interval, table["mean"], table.low, table.high, strict=True))
    index = ["series", "leader", "model"] if table.series.nunique() > 1 else ["leader", "model"]
    wide = table.pivot_table("text", index, "metric", aggfunc="first", sort=False)
    wide = wide.rename_axis(columns=None).reset_index()
    return Table(
        wide.rename(columns={"leader": "model", "model": "against"}),
        f"Gains in points at OOD level {level:g}, with paired 95% intervals."
        + seed_notes(results.seeds)[1],
    )


def by_class(results: GridResults) -> Table:
    """With the most data of the first series, at the highest level, as `held_out_recall` is."""
    (name, amount), level = list(amounts_of(results).items())[-1], results.scores.ood_level.max()
    scores = rows_where(results.scores, **amount, ood_level=level)
    by_seed = scores.groupby(["held_label", "model", "seed"], sort=False).ood_accuracy.mean()
    found = by_seed.groupby(level=[0, 1], sort=False).agg(["mean", "std"]).dropna(subset="mean")
    texts = pd.Series(map(with_spread, found["mean"], found["std"], strict=True), found.index, str)
    table = texts.unstack(sort=False).rename_axis(index="class", columns=None).reset_index()
    return Table(
        table,
        f"Held-out recall (%) of each class at level {level:g} with the most data ({name}), where "
        f"chance is {100 / results.class_count:.0f}{seed_notes(results.seeds)[0]}",
    )


def target(results: GridResults) -> Table | None:
    """Whether the corrected model is a gain, and not only a trade."""
    leads = rows_where(results.auc_differences, leader=CORRECTED, model=POOLED)
    if not {0, 100} <= set(leads.ood_level):
        return None
    recalls = _overall(results.auc, 100).query("metric == 'ood_accuracy'").set_index("model")
    ours, pooled, chance = recalls.loc[CORRECTED], recalls.loc[POOLED], 1 / results.class_count
    domain = _overall(leads, 100).set_index("metric").loc["domain_accuracy"]
    whole = _overall(leads, 0).set_index("metric").loc["id_accuracy"]
    rows = [
        (
            f"{RECALL_FACTOR} times the pooled model's held-out recall",
            f"{100 * ours['mean']:.1f}% against {100 * pooled['mean']:.1f}%",
            ours["mean"] >= RECALL_FACTOR * pooled["mean"] and ours["mean"] > 0,
        ),
        (
            f"Held-out recall clearly over the {chance:.0%} of chance",
            _text(ours),
            ours.low > chance,
        ),
        ("A clear gain over the whole domain", _text(domain), domain.low > 0),
        (
            f"At most {100 * MOST_LOST:g} point lost at level 0",
            _text(whole),
            whole["mean"] >= -MOST_LOST,
        ),
    ]
    frame = pd.DataFrame(rows, columns=["target", "measured", "met"])
    frame["met"] = np.where(frame.met, "yes" if results.seeds > 1 else "by these models", "no")
    caption = "The corrected model against the pooled one, with 95% intervals."
    return Table(frame, f"{caption}{seed_notes(results.seeds)[1]} {results.title}.")


def remaining_gap(results: GridResults) -> Table | None:
    """The pooled model's lead before and after specialists are given its number of steps."""
    table = rows_where(results.differences, view=ALL_CELLS, model=[SPECIALIZED, MATCHED])
    if table.model.nunique() < 2:
        return None
    inside = (table.metric == "id_accuracy") & (table.ood_level == table.ood_level.min())
    outside = (table.metric == "ood_accuracy") & (table.ood_level > 0)
    rows = []
    for (level, metric, x), pair in table[inside | outside].groupby(["ood_level", "metric", "x"]):
        before, after = (pair.set_index("model").loc[name] for name in (SPECIALIZED, MATCHED))
        rows.append(
            {
                "score": "ID" if metric == "id_accuracy" else "OOD",
                "level": level,
                "sampled (%)": x,
                f"over {SPECIALIZED}": _text(before),
                f"over {MATCHED}": _text(after),
                "share that remains": f"{after['mean'] / before['mean']:z.0%}".replace("-", "−")
                if before.low > 0
                else "no clear gap",
            }
        )
    caption = "The multi-domain model's lead in points, with paired 95% intervals."
    return Table(pd.DataFrame(rows), caption + seed_notes(results.seeds)[1])


def _overall(table: pd.DataFrame, level: float) -> pd.DataFrame:
    return rows_where(table, view=ALL_CELLS, ood_level=level)


def _text(row: pd.Series) -> str:
    return with_interval(row["mean"], row.low, row.high)
