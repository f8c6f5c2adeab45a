"""Cross-validation on the page: each fold's score, and each site's from outside and inside."""

import pandas as pd

from medlib import metrics
from medlib.errors import listing
from medlib.report.results import Table, metric_name, with_interval
from medlib.tasks.results import TaskResults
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
    score = with_interval(*pooled.estimate(pooled.metric))
    frame = pd.DataFrame([*rows, {"fold": POOLED, "images": len(pooled), "score": score}])
    frame = frame.fillna("")
    return Table(
        frame.loc[:, (frame != "").any()],
        f"Each fold's {metric_name(pooled.metric)} (%) with a 95% interval, by a model that was "
        "chosen and trained without it. A score leaves out the classes that its fold lacks.",
    )


def sites(results: TaskResults) -> Table | None:
    """Only where each fold is a domain."""
    inside, folds = results.tested, results.folds
    if inside is None or any(set(f.scored.rows.domain) != {name} for name, f in folds.items()):
        return None
    rows, metric = [], inside.metric
    for name, fold in folds.items():
        if len(known := inside.within(inside.rows.domain == name)):
            unknown = fold.scored.within(fold.scored.rows.index.isin(known.rows.index))
            sides = {"inside": known, "outside": unknown}
            scores = {side: with_interval(*one.estimate(metric)) for side, one in sides.items()}
            rows.append({"site": name, "images": len(known), **scores, "lacks": lacking(known)})
    caption = (
        f"The {metric_name(metric)} (%) on each site's test images, with 95% intervals. "
        "Inside is the saved model's, which trained on that site too. Outside is that of a model "
        "which never saw the site, on the same images."
    )
    return Table(pd.DataFrame(rows), caption) if rows else None
