"""What a task's page says first: how good the saved model is, and how it was chosen."""

import numpy as np
import pandas as pd

from medlib import metrics
from medlib.errors import listing
from medlib.report.results import Notes, Table, with_interval
from medlib.tasks.diagnosis import of_best, scorer_of, verdict
from medlib.tasks.results import Outcome, TaskResults, metric_name

# A recall from fewer test images is too rough to act on.
FEW_IMAGES = 10


def answer(results: TaskResults) -> Notes | None:
    if not (best := results.best()):
        return None
    task = best.entry.task
    score, low, high = scorer_of(best).score(task.metric, [best.logits]).estimate()
    trivial, guess = trivial_answer(best)
    found = f"The saved model's test {metric_name(task.metric)} (%) is "
    if np.isnan(score) or trivial is None:
        return Notes(found + "undefined on these test images.", [_probabilities(best)])
    headline = found + f"{with_interval(score, low, high)}, where {guess} gets {100 * trivial:.1f}."
    if np.isnan(low):
        headline += " There are too few test patients to say that it is any better than that."
    elif not low > trivial:
        clearly = "" if score <= trivial else "clearly "
        headline += f" It is not {clearly}better than that trivial answer, so do not use it."
    lines = [_members(best) if best.blend else verdict(results), *_thin_classes(best)]
    return Notes(headline, [*filter(None, lines), _probabilities(best)])


def trivial_answer(best: Outcome) -> tuple[float | None, str]:
    """The test score of what needs no image, and its name."""
    task = best.entry.task
    seen, classes = task.manifest.targets[task.manifest.split_rows["train"]], task.manifest.classes
    if seen.ndim == 2:
        logits = (seen == 1).sum(axis=0) - (seen == 0).sum(axis=0)
        guess = "giving every image the usual labels"
    else:
        logits = np.bincount(seen, minlength=len(classes))
        guess = f"always answering {classes[logits.argmax()]}"
    return metrics.score(task.metric, np.tile(logits, (len(best.targets), 1)), best.targets), guess


@of_best
def recalls(best: Outcome) -> Table:
    estimates = scorer_of(best).recalls([best.logits]).estimate()
    frame = pd.DataFrame({"class": best.entry.task.manifest.classes, "test images": _counts(best)})
    frame["recall"] = list(map(with_interval, *estimates))
    return Table(frame, "The saved model's recall (%) of each class on test, with 95% intervals.")


def _counts(best: Outcome) -> np.ndarray:
    return metrics.decisions(best.logits, best.targets)[1].sum(axis=0)


def _thin_classes(best: Outcome) -> list[str]:
    pairs = list(zip(best.entry.task.manifest.classes, _counts(best), strict=True))
    absent = [name for name, count in pairs if not count]
    few = [f"{name} ({count})" for name, count in pairs if 0 < count < FEW_IMAGES]
    lines = [f"The score leaves out {listing(absent)}, with no test image."] if absent else []
    return lines + ([f"Too few test images to trust the recall of {listing(few)}."] if few else [])


def _members(best: Outcome) -> str:
    names = [f"{m.entry.method} on {m.entry.columns['backbone']}" for m in best.members]
    if not len(best.run.selection.validation):
        return f"With no validation images to choose by, it blends {'; '.join(names)}."
    if len(names) == 1:
        return f"It is {names[0]}. On validation, blending it with another finalist did not help."
    return (
        f"It is a blend, whose validation loss is below each of its members': {'; '.join(names)}."
    )


def _probabilities(best: Outcome) -> str:
    if not best.blend:
        assumed = "even classes" if best.run.recipe.class_weights else "training's mix of classes"
        return f"Its probabilities assume {assumed}, and are not calibrated."
    how = "are calibrated on validation, and"
    if not len(best.run.selection.validation):
        how = "are not calibrated, for want of validation images. They"
    if not best.assumes_even_classes:
        return f"Its probabilities {how} assume that classes are as common as in training."
    if best.targets.ndim == 2:
        return f"Its probabilities {how} assume that each label is as often present as absent."
    return (
        f"Its probabilities {how} assume that all classes are equally common. For another mix, "
        "multiply each by its class's frequency and divide by their sum."
    )
