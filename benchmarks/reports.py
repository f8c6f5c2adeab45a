"""Planning and reporting at the size of the paper's MedMNIST study, prediction, and start-up."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.invented import write_organs
from benchmarks.measure import BIN, command, digits, report
from medlib.store import Record
from medlib.studies import MedMNISTViews

# Each view's images in Organ{A,C,S}MNIST, which are shared evenly among 11 organs here.
ORGANS = {"a": (34561, 6491, 17778), "c": (12975, 2392, 8216), "s": (13932, 2452, 8827)}
PLAIN_SAMPLE = 200
STUDY = """
import json, sys; from medlib.studies import MedMNISTViews
getattr(MedMNISTViews(**json.loads(sys.argv[1])), sys.argv[2])()
"""
PREDICT = "import sys; from medlib.predict import predict; predict(*sys.argv[1:])"
PLAIN_PREDICT = """
import os, sys, timm, torch; from torchvision import datasets, transforms as t
model = timm.create_model(f"local-dir:{sys.argv[1]}", pretrained=True).eval()
images = datasets.ImageFolder(sys.argv[2], t.Compose([t.Resize(32), t.ToTensor()]))
with torch.no_grad():
    for batch, _ in torch.utils.data.DataLoader(images, 128, num_workers=os.cpu_count()):
        model(batch).softmax(1)
"""


def fill_store(study: MedMNISTViews) -> None:
    """Runs with one test set are links to one file of random logits, which saves 7 GB."""
    record = Record([{"loss": 1.0, "validation_score": 0.5}] * 25, 1, 1.0, {}, {"hardware": "none"})
    firsts: dict[str, str] = {}
    for key, run in study.runs.items():
        rows, path = run.selection.test, study.store.path(key)
        if (first := firsts.setdefault(rows.digest, key)) == key:
            study.store.save(
                key, {"test": np.random.default_rng(0).random((len(rows), 11))}, record
            )
        else:
            path.parent.mkdir(exist_ok=True)
            os.link(study.store.path(first), path)


def plain_report_seconds(study: MedMNISTViews) -> float:
    """Each run's cell recalls with pandas, and no intervals. Timed on a sample."""
    runs = list(study.runs.values())[:: len(study.runs) // PLAIN_SAMPLE]
    tests = [study.manifest.rows.loc[run.selection.test.indices()] for run in runs]
    start = time.perf_counter()
    for run, rows in zip(runs, tests, strict=True):
        hits = (
            pd.Series(study.store.logits(run.key).argmax(axis=1), rows.index)
            == rows.label.cat.codes
        )
        hits.groupby([rows.label, rows.domain], observed=True).mean()
    return (time.perf_counter() - start) * len(study.runs) / len(runs)


def planning_and_reporting(scratch: Path) -> None:
    splits = "train", "val", "test"
    counts = {
        v: {s: [n // 11] * 11 for s, n in zip(splits, ns, strict=True)} for v, ns in ORGANS.items()
    }
    data = write_organs(scratch / "organs", counts)
    settings = {"preset": "paper", "data": data, "store": scratch / "store", "out": scratch / "out"}
    text, study = json.dumps(settings, default=str), MedMNISTViews(**settings)
    page = BIN / "papermill", "notebooks/medmnist_views.py", scratch / "page.ipynb", "-y", text

    def line(what: str, *words: object, plain: float | None = None) -> None:
        _, seconds, gigabytes = command(*words)
        report(what, seconds, plain, f"{gigabytes:.2f} GB")

    line("Planning 14,000 runs, first time, papermill", *page, "-p", "dry_run", "true")
    line("Planning 14,000 runs, Python", sys.executable, "-c", STUDY, text, "cost")
    fill_store(study)
    plain = plain_report_seconds(study)
    line(
        f"Reporting {len(study.runs):,} runs, Python",
        sys.executable,
        "-c",
        STUDY,
        text,
        "run",
        plain=plain,
    )
    line("The same with every figure, papermill", *page, plain=plain)


def prediction(scratch: Path) -> None:
    data = digits(scratch / "digits", 250)
    small = {"models": ["multi-domain"], "ood_levels": [0], "sampling_percents": [5], "epochs": 1}
    study = MedMNISTViews(data=data, store=scratch / "store", out=scratch / "out", **small)
    study.run()
    model, files = study.save_model(scratch / "model"), sorted(data.glob("*.png"))
    for count in 10, 20_000:
        (folder := scratch / str(count) / "images").mkdir(parents=True)
        for number in range(count):
            os.link(files[number % len(files)], folder / f"{number}.png")
        plain = command(sys.executable, "-c", PLAIN_PREDICT, model, folder.parent)[1]
        for interface, words in {
            "`medlib predict`": (BIN / "medlib", "predict"),
            "Python": (sys.executable, "-c", PREDICT),
        }.items():
            report(
                f"Predicting {count:,} images, {interface}",
                command(*words, model, folder)[1],
                plain,
            )


def run(scratch: Path) -> None:
    plain = command(sys.executable, "-c", "import torch, timm")[1]
    report("`medlib --help`", command(BIN / "medlib", "--help")[1], plain, "against importing timm")
    report(
        "Importing the studies", command(sys.executable, "-c", "import medlib.studies")[1], plain
    )
    planning_and_reporting(scratch)
    prediction(scratch)
