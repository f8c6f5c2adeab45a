"""Two checks of the whole pipeline: against published scores, and against a known leak."""

import pandas as pd

from medlib.report.results import Table, seed_notes, with_interval
from medlib.tasks.results import TaskResults

# ResNet-18 at 28 px, from Yang et al., "MedMNIST v2".
PUBLISHED = {
    ("breastmnist", "auroc"): 0.901,
    ("breastmnist", "accuracy"): 0.863,
    ("retinamnist", "auroc"): 0.717,
    ("retinamnist", "accuracy"): 0.524,
}


def beside_published(results: TaskResults) -> Table | None:
    rows = [
        {
            "dataset": row.task,
            "metric": row.metric,
            "measured here": with_interval(row.score, row.low, row.high),
            "cited": f"{100 * cited:.1f}",
            "inside our interval": "yes" if row.low <= cited <= row.high else "no",
        }
        for row in results.means.query("leaks == 'keep'").itertuples()
        if (cited := PUBLISHED.get((row.task.casefold(), row.metric)))
    ]
    caption = (
        "Test scores (%) on the publisher's splits, beside MedMNIST v2's for ResNet-18 at 28 px."
    )
    return Table(pd.DataFrame(rows), caption) if rows else None


def worth_of_leaks(results: TaskResults) -> Table:
    rows = []
    for task, pair in results.means.query("metric == 'accuracy'").groupby("task", sort=False):
        kept, dropped = pair.itertuples()
        rows.append(
            {
                "dataset": task,
                "leaks kept": with_interval(kept.score, kept.low, kept.high),
                "leaks dropped": with_interval(dropped.score, dropped.low, dropped.high),
                "difference": with_interval(*results.resampled.lead(kept.Index, dropped.Index)),
            }
        )
    caption = "Accuracy (%) on the same test images, with 95% intervals."
    return Table(pd.DataFrame(rows), caption + seed_notes(results.seeds)[1])
