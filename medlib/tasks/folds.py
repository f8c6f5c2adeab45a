"""Cross-validation on the page: each fold's score, and each site's from outside and inside."""

from dataclasses import replace

import pandas as pd

from medlib import metrics
from medlib.errors import listing
from medlib.report.intervals import Draws, Estimate
from medlib.report.results import Table, metric_name, with_interval
from medlib.tasks.results import TaskResults
from medlib.validation.card import rows_read
from medlib.validation.measures import lacking

POOLED = "all"


def fold_scores(results: TaskResults) -> pd.DataFrame:
    """The last row pools the answers of all the folds."""
    parts = [(name, fold.scored) for name, fold in results.folds.items()]
    return pd.DataFrame(
        {"fold": name, "images": len(scored)}
        | {m: scored.estimate(m).mean for m in metrics.METRICS}
        for name, scored in [*parts, (POOLED, results.scored)]
        if scored is not None
    )


def mean_of_folds(results: TaskResults) -> Estimate:
    """Each fold is scored apart, under the one bootstrap of all their patients."""
    pooled = results.scored
    assert pooled
    folds = [pooled.rows.index.isin(fold.scored.rows.index) for fold in results.folds.values()]
    logits = pooled.logits if pooled.metric == "auroc" else pooled.decided
    draws = [pooled.scorer.within(own).score(pooled.metric, [logits[own]]) for own in folds]
    # One answer weighs less in a mean of several scores than in one of them.
    mean = Draws.stack(draws).mean()
    return replace(mean, sizes=mean.sizes / len(folds)).estimate()


def cross_validation(results: TaskResults) -> Table | None:
    if not (results.folds and (pooled := results.scored) is not None):
        return None
    rows = [
        {
            "fold": name,
            "images": len(fold.scored),
            "score": with_interval(*fold.scored.estimate(pooled.metric)),
            "lacks": lacking(fold.scored),
            "not in its training": listing(fold.untrained),
            "chose": fold.chosen,
        }
        for name, fold in results.folds.items()
    ]
    for name, estimate in (
        ("mean", mean_of_folds(results)),
        (POOLED, pooled.estimate(pooled.metric)),
    ):
        rows.append({"fold": name, "images": len(pooled), "score": with_interval(*estimate)})
    frame = pd.DataFrame(rows).fillna("")
    return Table(
        frame.loc[:, (frame != "").any()],
        f"Each fold's {metric_name(pooled.metric)} (%) with a 95% interval, by a model that was "
        "chosen and trained without it. A score leaves out the classes that its fold lacks. "
        "The last row pools their answers, which lowers AUROC where the models' scales differ.",
    )


def sites(results: TaskResults) -> Table | None:
    """Only where each fold is a domain."""
    inside, best, folds = results.tested, results.best(), results.folds
    if not (inside and best) or any(set(f.scored.rows.domain) != {k} for k, f in folds.items()):
        return None
    rows, metric = [], inside.metric
    trained = set(best.entry.task.manifest.rows.domain[rows_read(best.runs, "train")])
    for name, fold in folds.items():
        if len(known := inside.within(inside.rows.domain == name)):
            unknown = fold.scored.within(fold.scored.rows.index.isin(known.rows.index))
            rows.append(
                {
                    "site": name,
                    "images": len(known),
                    "inside": with_interval(*known.estimate(metric)) if name in trained else "",
                    "outside": with_interval(*unknown.estimate(metric)),
                    "lacks": lacking(known),
                }
            )
    caption = (
        f"The {metric_name(metric)} (%) on each site's test images, with 95% intervals. "
        "Inside is the saved model's, if it trained on that site too. Outside is that of a model "
        "which never saw the site, on the same images."
    )
    return Table(pd.DataFrame(rows), caption) if rows else None
