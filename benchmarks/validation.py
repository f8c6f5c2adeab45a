"""Validation on public data: `python -m benchmarks.validation DATA PART [NAME ...]`."""

import time
from pathlib import Path

import pandas as pd
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import medlib
from benchmarks.search import lesions, run_parts
from medlib.report.results import with_interval
from medlib.studies import YourTask
from medlib.tasks.folds import sites

FROZEN = {
    "all": {"methods": ["linear"], "max_train_images": "all"},
    "capped": {"methods": ["linear"]},
}


def folds(data: Path, scratch: Path, name: str) -> str:
    """The times of one split and of five folds, each from an empty store. Then by source."""
    settings = FROZEN[name] | {"data": data / "ham10000", "device": "cpu"}
    cells = []
    for count, store in (None, "one"), (5, "five"), ("domain", "five"):
        start = time.perf_counter()
        study = YourTask(**settings, folds=count, store=scratch / store, out=scratch / f"{count}")
        results, seconds = study.run(), time.perf_counter() - start
        found = pd.read_csv(study.out / "predictions.csv")
        ours = [results.scored.estimate(metric) for metric in ("balanced_accuracy", "auroc")]
        theirs = (
            balanced_accuracy_score(found.truth, found.label),
            roc_auc_score(found.truth, found.iloc[:, 4:], multi_class="ovr"),
        )
        gap = max(abs(own.mean - other) for own, other in zip(ours, theirs, strict=True))
        cells.append(f"{with_interval(*ours[0])} in {seconds:.0f} s, off by {gap:.0e}")
    return f"{' | '.join(cells)}\n{sites(results)}"


def skin(data: Path, scratch: Path, preset: str) -> str:
    """Melanoma at a target of 0.9, and the flagged shares of its test split and BRISC's."""
    options = {"store": scratch / "store", "device": "cpu"}
    skin = medlib.load(lesions(data, scratch, 0), **options)
    model = medlib.fit(skin, preset=preset, positive_label="mel", target_sensitivity=0.9)
    scores, brains = model.evaluate(skin), pd.read_csv(data / "brisc/labels.csv")
    brains = model.predict(f"{data}/brisc/" + brains.path[brains.split == "test"], details=True)
    shares = len(scores["unfamiliar_images"]) / scores["images"], brains.unfamiliar.mean()
    sides = (_scored(scores, name) for name in ("sensitivity", "specificity"))
    return " | ".join([*sides, *(f"{share:.1%}" for share in shares)])


def source(data: Path, scratch: Path, name: str) -> str:
    """The flagged shares of a quick model's test split, and of a source that it never saw."""
    rows, store = pd.read_csv(lesions(data, scratch, 0)), scratch / "store"
    others = medlib.load(rows[rows.domain != name], store=store, device="cpu")
    model, cells = medlib.fit(others, preset="quick"), []
    for scores in model.evaluate(others), model.evaluate(rows[rows.domain == name], store=store):
        flagged = len(scores["unfamiliar_images"]) / scores["images"]
        cells.append(f"{_scored(scores, 'balanced_accuracy')}, {flagged:.1%} flagged")
    return " | ".join(cells)


def _scored(scores: dict, name: str) -> str:
    return with_interval(scores[name], *scores[f"{name}_interval"])


if __name__ == "__main__":
    run_parts({folds: FROZEN, skin: ["quick", "laptop"], source: ["rosendahl"]}, __doc__)
