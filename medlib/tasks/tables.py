"""Med-VTAB's Tables 1 to 9: ours in the paper's shape, and the paper's own apart from them."""

from importlib.resources import files

import numpy as np
import pandas as pd

from medlib.report.results import Table, rows_where, seed_notes, with_interval, with_spread
from medlib.report.tables import wide
from medlib.tasks.results import TaskResults, metric_names

PAPER = "A Large-scale Medical Visual Task Adaptation Benchmark"
MODALITY_TABLES = {1: "colour images", 2: "X-ray images", 3: "OCT, CT, MRI and other grey images"}
# What gives the paper's totals with ViT-B and 19 tasks. A smaller ViT has others.
PROMPTS_OF_TOTAL = {"1.01X": 1, "1.02X": 5, "1.05X": 20, "1.10X": 45, "1.17X": 80, "1.39X": 187}
# Table 7 has the splits that leave no patient, or at least this share of them, unseen.
TABLE_7_UNSEEN_SHARE = 60 / 160


def published(number: int) -> Table:
    """A table of the paper, as cited data."""
    values = rows_where(_published_values(), table=number)
    frame = wide(values, ["row", "total"], "column").rename(columns={"row": ""})
    frame = frame.loc[:, frame.ne("").any()]
    caption = f"Cited, not measured here: Table {number} of “{PAPER}”, with ViT-B."
    if number >= 5:
        frame.insert(0, "prompt_length", frame.total.map(PROMPTS_OF_TOTAL))
        caption += " We infer the prompts from the total. Match rows with ours by prompts."
    return Table(frame, caption)


def by_modality(results: TaskResults, number: int) -> Table | None:
    """Tables 1 to 3."""
    tasks = {task for task, kind in results.kinds.items() if _table_number(task, kind) == number}
    means = results.means[results.means.task.isin(tasks)]
    what = f"methods on {MODALITY_TABLES[number]}"
    return _scores(results, means, ["backbone", "method"], "task", what) if tasks else None


def by_model(results: TaskResults) -> Table:
    """Table 4."""
    return _scores(results, results.means, ["method", "backbone"], "task", "each model")


def by_prompt_length(results: TaskResults) -> Table:
    """Table 5, which has the study's first backbone."""
    means = results.means[results.means.backbone == results.means.backbone.iloc[0]]
    return _scores(results, _longest_first(means), ["prompt_length"], "task", "VPT-Deep")


def by_pretraining(results: TaskResults) -> Table | None:
    """Table 6, which has the lengths that both backbones were run at."""
    means = results.means
    means = means[means.groupby("prompt_length").backbone.transform("nunique") > 1]
    if means.empty:
        return None
    means = means.sort_values("prompt_length", kind="stable")
    return _scores(results, means, ["prompt_length", "backbone"], "task", "VPT-Deep")


def by_patients(results: TaskResults, number: int, images: str = "all") -> Table | None:
    """Tables 7 to 9. Where no patient is unseen, the score is on seen patients' other images."""
    means = _longest_first(results.means[results.means.images == images])
    seen, unseen = means.seen_patients, means.unseen_patients
    cohort = (seen + unseen).max()
    named = (unseen.astype(str) + " unseen").where(unseen > 0, seen.astype(str) + " seen")
    if number == 7:
        split_shown = (seen == cohort) | (cohort - seen >= TABLE_7_UNSEEN_SHARE * cohort - 0.5)
        shown = split_shown & ((unseen == 0) | (seen + unseen == cohort))
        named = named.where(unseen == 0, named + " (" + seen.astype(str) + " seen)")
    elif number == 8:
        shown = seen == seen.iloc[np.argmin(abs(seen - cohort / 2))]
    else:
        shown, named = unseen == unseen[unseen > 0].min(), seen.astype(str) + " seen"
    # As in the paper: the most seen patients first, and for each their own score, then the unseen.
    rows = means.assign(patients=named, is_seen=unseen == 0)[shown]
    rows = rows.sort_values(["seen_patients", "is_seen", "unseen_patients"], ascending=False)
    if rows.empty:
        return None
    what = f"VPT-Deep on {unseen[shown].min()} unseen patients" if number == 9 else "VPT-Deep"
    if images != "all":
        what += ", with equally many training images in every column"
    return _scores(results, rows, ["prompt_length"], "patients", what)


def leads(results: TaskResults, within: list[str], over: str | None = None) -> Table | None:
    """Each row against the first of its group, or against the first with the method `over`.

    A model with two experts is in the group of its first.
    """
    table = results.leads(within, lambda group: (group.method == over).idxmax())
    axes = results.axes
    differing = [a for a in axes if (table[a] != table[a][table.reference].to_numpy()).any()]
    if not differing:
        return None
    names = table[differing].astype(str).agg(", ".join, axis=1)
    words = (
        ("better", "worse")
        if results.seeds > 1
        else ("this model is ahead", "this model is behind")
    )
    frame = table[axes].assign(
        **{"against": names[table.reference].to_numpy()},
        lead=list(map(with_interval, table.lead, table.lead_low, table.lead_high, strict=True)),
        verdict=np.select(
            [table.lead_low.isna(), table.lead_low > 0, table.lead_high < 0],
            ["", *words],
            "no clear difference",
        ),
    )
    _, caveat = seed_notes(results.seeds)
    caption = (
        f"Differences in points, with paired 95% intervals that allow for their number.{caveat}"
    )
    return Table(frame[table.reference != table.index], caption)


def recalls(results: TaskResults) -> Table:
    table = results.recalls
    table = table.assign(
        text=list(map(with_interval, table.recall, table.low, table.high, strict=True))
    )
    rows, columns = results.axes, "label"
    if "task" in rows:
        # Tasks have different classes, so those go down the page.
        rows, columns = [*(axis for axis in rows if axis != "method"), "label"], "method"
    frame = wide(table, rows, columns).fillna("")
    return Table(frame, "Recall (%) of each class, with 95% intervals.")


def _scores(
    results: TaskResults, means: pd.DataFrame, rows: list[str], columns: str, what: str
) -> Table:
    total = means.groupby(rows).total_x.transform("mean").map("{:.2f}X".format, na_action="ignore")
    text = list(map(with_spread, means.score, means.score_sd, strict=True))
    frame = wide(means.assign(total=total.fillna(""), text=text), [*rows, "total"], columns)
    metric, spread = metric_names(means), seed_notes(results.seeds)[0]
    return Table(frame, f"Measured here: test {metric} (%) of {what}{spread} {results.title}.")


def _longest_first(means: pd.DataFrame) -> pd.DataFrame:
    return means.sort_values("prompt_length", ascending=False, kind="stable")


def _published_values() -> pd.DataFrame:
    path = files("medlib.tasks") / "med_vtab_published.csv"
    lines = pd.read_csv(str(path), comment="#", dtype=str).fillna("").astype({"table": int})
    headers = lines[lines.total == ""].set_index("table")["values"].str.split(";")
    lines = lines[lines.total != ""]
    cells = lines.assign(column=lines.table.map(headers), text=lines["values"].str.split(";"))
    return cells.explode(["column", "text"])


def _table_number(task: str, kind: str) -> int:
    values = _published_values()
    listed = values.table[(values.column == task) & (values.table <= 3)]
    return int(listed.iloc[0]) if len(listed) else {"colour": 1, "X-ray": 2, "grey": 3}[kind]
