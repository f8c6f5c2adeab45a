"""The tables that reviewers expect. Every interval resamples patients, not images."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from medlib import metrics
from medlib.errors import listing, plural
from medlib.report.intervals import Estimate
from medlib.report.results import Notes, Table, metric_name, with_interval
from medlib.validation.scored import Scored, if_scored

# scikit-learn takes one weighting at a time, so its measures get fewer than medlib's own.
RESAMPLES = 200
UNDEFINED = Estimate(np.nan, np.nan, np.nan)


def estimates(scored: Scored) -> dict[str, Estimate]:
    """Each metric; for grades `kappa`; and under a threshold, `sensitivity` and `specificity`."""
    found = {name: scored.estimate(name) for name in metrics.METRICS}
    if scored.grades and not scored.multi_label:
        found["kappa"] = _kappa(scored)
    if scored.threshold:
        shares = _shares(scored, scored.classes.index(scored.threshold.label))
        found |= {name: shares[name] for name in ("sensitivity", "specificity")}
    return found


def trivial_answer(scored: Scored, metric: str) -> tuple[float | None, str]:
    """The score of the best answer that needs no image, and its name."""
    logits = scored.truth.sum(axis=0) - scored.absent.sum(axis=0)
    guess = f"always answering {scored.classes[logits.argmax()]}"
    if scored.multi_label:
        guess = "giving every image the usual labels"
    return metrics.score(metric, np.tile(logits, (len(scored), 1)), scored.targets), guess


@if_scored
def overall(scored: Scored) -> Table:
    found = estimates(scored)
    trivial = {name: trivial_answer(scored, name)[0] for name in metrics.METRICS} | {"kappa": 0.0}
    frame = pd.DataFrame(
        {
            "measure": metric_name(name),
            "score": with_interval(*estimate),
            "trivial": None if (score := trivial.get(name)) is None else f"{100 * score:.1f}",
        }
        for name, estimate in found.items()
    )
    caption = f"{scored.title}: scores (%) with 95% intervals, beside "
    caption += f"{trivial_answer(scored, scored.metric)[1]}."
    if "kappa" in found:
        caption += f" Kappa is quadratic, over the grades {listing(scored.grades, 12)} in order."
    if scored.threshold:
        caption += f" Sensitivity and specificity are for {scored.threshold.label}."
    return Table(frame, caption)


@if_scored
def by_class(scored: Scored) -> Table:
    rows = []
    for k, name in enumerate(scored.classes):
        found = _shares(scored, k) | {"AUROC": class_auroc(scored, k)}
        texts = {measure: with_interval(*estimate) for measure, estimate in found.items()}
        rows.append({"class": name, "images": scored.truth[:, k].sum(), **texts})
    return Table(
        pd.DataFrame(rows),
        f"{scored.title}: each class against the rest (%, with 95% intervals). The positive and "
        "negative predictive values hold only where classes are as common as here.",
    )


@if_scored
def by_domain(scored: Scored) -> Table | None:
    domains, rows = sorted(set(scored.rows.domain)), []
    if len(domains) < 2:
        return None
    for domain in domains:
        inside = scored.within(scored.rows.domain == domain)
        rows.append({"domain": domain, "images": len(inside)})
        for metric in scored.metric, "balanced_accuracy":
            rows[-1][metric_name(metric)] = with_interval(*inside.estimate(metric))
        rows[-1]["lacks"] = lacking(inside)
    return Table(
        pd.DataFrame(rows),
        f"{scored.title}: scores (%) by domain, with 95% intervals. A score leaves out the classes "
        "that its domain lacks, and chance is higher among fewer.",
    )


def lacking(scored: Scored) -> str:
    return listing(np.array(scored.classes)[~scored.truth.any(axis=0)].tolist())


@if_scored
def by_patient(scored: Scored) -> Table | None:
    """None where nobody has several images, or most patients' images differ in label."""
    patients = of_patients(scored)
    count = scored.rows.unit.nunique()
    if count == len(scored) or len(patients) < count / 2:
        return None
    frame = pd.DataFrame(
        {"scored by": name, "count": len(part)}
        | {metric_name(m): with_interval(*part.estimate(m)) for m in metrics.METRICS}
        for name, part in {"image": scored, "patient": patients}.items()
    )
    caption = (
        f"{scored.title}: scores (%) with 95% intervals. A patient, or whatever else groups the "
        "images, gets the mean of their logits."
    )
    if mixed := count - len(patients):
        caption += f" Left out, since their images differ in label: {plural(mixed, 'patient')}."
    return Table(frame, caption)


def of_patients(scored: Scored) -> Scored:
    """One answer for each patient whose images all have one label."""
    units = scored.rows.unit.to_numpy()
    labels = pd.Series(np.unique(scored.targets, axis=0, return_inverse=True)[1].ravel())
    is_kept = (labels.groupby(units).transform("nunique") == 1) & ~pd.Series(units).duplicated()
    logits, decided = (metrics.by_volume(own, units) for own in (scored.logits, scored.decided))
    return replace(scored, logits=logits, decided=decided).within(is_kept)


@if_scored
def at_threshold(scored: Scored) -> Notes | None:
    if not (threshold := scored.threshold):
        return None
    shares = _shares(scored, scored.classes.index(threshold.label))
    got, aim = shares["sensitivity"], threshold.target_sensitivity
    text = (
        f"The threshold for {threshold.label} met a sensitivity (%) of {100 * aim:g} on validation."
    )
    if np.isnan(got.mean):
        return Notes(f"{text} No image here has that label.")
    text += f" Here it got {with_interval(*got)}"
    if specificity := with_interval(*shares["specificity"]):
        text += f", at a specificity of {specificity}"
    return Notes(text + (". That clearly misses the target." if got.high < aim else "."))


def class_auroc(scored: Scored, k: int) -> Estimate:
    evidence, truth = scored.against_the_rest(k)
    if not {0, 1} <= set(truth):
        return UNDEFINED
    scorer = replace(scored.scorer, targets=truth[:, None], class_count=1)
    return scorer.score("auroc", [evidence[:, None]]).estimate()


def average_precision(scored: Scored, k: int) -> Estimate:
    from sklearn.metrics import average_precision_score  # late, since it is slow to import

    evidence, truth = scored.against_the_rest(k)
    known = truth >= 0
    return _resampled(
        scored,
        lambda w: average_precision_score(truth[known], evidence[known], sample_weight=w[known]),
    )


def _kappa(scored: Scored) -> Estimate:
    from sklearn.metrics import cohen_kappa_score

    if len(set(scored.targets)) < 2:
        return UNDEFINED
    order = [scored.classes.index(grade) for grade in scored.grades]
    pair = scored.targets, scored.decided.argmax(axis=1)
    return _resampled(
        scored,
        lambda w: cohen_kappa_score(*pair, labels=order, weights="quadratic", sample_weight=w),
    )


def _resampled(scored: Scored, measure: Callable[[np.ndarray], float]) -> Estimate:
    score, weights = measure(np.ones(len(scored))), scored.scorer.weights[1 : 1 + RESAMPLES]
    if np.isnan(weights).any():
        return Estimate(score, np.nan, np.nan)
    low, high = np.quantile([measure(row) for row in weights], [0.025, 0.975])
    return Estimate(score, min(low, score), max(high, score))


def _shares(scored: Scored, k: int) -> dict[str, Estimate]:
    called, truth, absent = (flags[:, k] for flags in (scored.calls, scored.truth, scored.absent))
    known = truth | absent
    among = {"sensitivity": truth, "specificity": absent}
    among |= {"PPV": called & known, "NPV": ~called & known}
    return {name: scored.scorer.share(called == truth, images) for name, images in among.items()}
