"""A study's chosen model: how it stands among its rivals, what it sees, and where to cut."""

import numpy as np
import pandas as pd
from scipy.special import expit

from medlib import metrics
from medlib.report.results import Table, with_interval
from medlib.report.scorer import Scorer
from medlib.report.style import Plot, panels, picture, short, styled
from medlib.tasks.results import TaskResults
from medlib.validation.thresholds import against_the_rest, best_threshold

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


def operating_point(results: TaskResults, positive: str | None = None) -> Table | None:
    """One class against the rest, at the usual threshold and at those that validation suggests.

    Only the user knows which class is the finding. Of two, without `positive`, each has its recall.
    """
    if not (best := results.best()):
        return None
    classes, multi_label = best.run.selection.classes, best.targets.ndim == 2
    if not positive and (len(classes) != 2 or multi_label):
        return None
    k = classes.index(positive or classes[1])
    headers = ["sensitivity", "specificity"]
    if not positive:
        headers = [f"recall of {name}" for name in classes[::-1]]
    evidence, truth = against_the_rest(best.logits, best.targets, k)
    usual = 0.0 if len(classes) == 2 or multi_label else np.nan
    rules = {"the likeliest class": (usual, metrics.calls_of(best.logits, multi_label)[:, k])}

    seen, seen_truth = against_the_rest(*best.validation_answers, k)
    if {0, 1} <= set(seen_truth):
        cut = best_threshold(seen[seen_truth >= 0], seen_truth[seen_truth >= 0] == 1)
        rules["chosen on validation"] = cut, evidence > cut
    if saved := results.tested and results.tested.threshold:
        rules["saved in the model"] = saved.log_odds, evidence > saved.log_odds

    scorer, rows = Scorer.of(truth, best.entry.task.manifest.units[best.entry.scored], 2), []
    for rule, (cut, called) in rules.items():
        shares = (scorer.share(called == truth, truth == side) for side in (1, 0))
        rows.append([rule, round(expit(cut), 4), *(with_interval(*share) for share in shares)])
    return Table(
        pd.DataFrame(rows, columns=["rule", "threshold", *headers]),
        f"The saved model on test, {classes[k]} against the rest (%, with 95% intervals). It is "
        "called when its probability is over the threshold.",
    )
