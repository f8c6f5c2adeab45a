"""Grid studies beside the plain loop.

medlib is charged for everything from an empty store. The plain loop is charged for training alone:
it trains a sample of the runs, one process a core, and its rate is applied to the rest.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import plain_loop
from benchmarks.measure import digits, report, study_seconds
from medlib.studies import ImageCLEF, MedMNISTViews
from medlib.train.processor import product_type

GRID = {"preset": "laptop", "sampling_percents": [100], "ood_levels": [0, 100], "device": "cpu"}
CELLS = [["2", "m0"], ["3", "m1"], ["5", "m2"]]


def compare(
    name: str, kind: type, scratch: Path, interface: str = "Python", **chosen: object
) -> None:
    settings = GRID | chosen | {"store": scratch / name, "out": scratch / "out"}
    study = kind(**settings | {"store": scratch / f"{name} planned"})
    estimate, cores = study.cost().seconds, len(study.devices)
    ours = study_seconds(kind, settings, interface)

    # As many of each model's runs as there are cores, so that the plain loop's cores stay busy.
    models: dict[str, list] = {}
    for key, run in study.runs.items():
        models.setdefault(study.runs[key].description.split(",")[0].split()[0], []).append(run)
    store, plain, right = kind(**settings).store, 0.0, []
    for runs in models.values():
        jobs = [run.job() for run in runs[:cores]]
        outcomes = plain_loop.on_each_core(jobs, cores, data_loader=kind is ImageCLEF)
        share = sum(run.image_passes for run in runs[:cores]) / sum(r.image_passes for r in runs)
        plain += sum(outcome.seconds for outcome in outcomes) / cores / share
        right += [
            [np.mean(found == job.test.targets) for found in (store.predicted(job.key), predicted)]
            for job, (predicted, *_) in zip(jobs, outcomes, strict=True)
        ]
    passes = sum(run.image_passes for run in study.runs.values())
    note = "{:,.0f} images a second; accuracy {:.2f}, plain {:.2f}; estimated {:.0f} s"
    what = f"{name}, {len(study.runs)} runs, {interface}"
    report(what, ours, plain, note.format(passes / ours, *np.mean(right, axis=0), estimate))


def run(scratch: Path) -> None:
    grey, colour = digits(scratch / "L", 75, "L"), digits(scratch / "RGB", 60)
    views = partial(compare, kind=MedMNISTViews, scratch=scratch)
    views("32 px grey", data=grey, cells=CELLS, seeds=[1, 2])
    views("32 px specialists", data=grey, models=["specialized"], seeds=[1])
    views("32 px colour", data=colour, cells=CELLS, seeds=[1])
    small = {"data": grey, "cells": CELLS, "seeds": [1], "sampling_percents": [25]}
    views("32 px grey, small", interface="papermill", **small)
    if product_type("mixed", torch.device("cpu")) != torch.float32:
        views("32 px grey, float32", data=grey, cells=CELLS, seeds=[1], precision="float32")
    large = {"data": digits(scratch / "224", 10, side=224), "image_size": 224, "seeds": [1, 2]}
    large |= {"models": ["multi-domain"], "ood_levels": [0], "epochs": 3}
    compare("224 px", ImageCLEF, scratch, **large)
