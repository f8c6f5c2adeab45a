"""A whole table of ViT methods beside plain timm and PEFT: 14 methods, each at 2 rates.

medlib is charged for everything from an empty store. The plain code trains one of each method's
runs, which are all equally long, and is charged that training time alone for each of them.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import plain_loop
from benchmarks.measure import digits, report, study_seconds
from medlib.models.methods import METHODS
from medlib.studies import MedVTABTables


def compare(backbone: str, interface: str, scratch: Path, **chosen: object) -> None:
    settings = {"preset": "laptop", "methods": list(METHODS), "device": "cpu"}
    settings |= {"image_size": 96, "batch_size": 16} | chosen
    settings |= {"backbone": backbone, "medical_backbone": backbone, "out": scratch / "out"}
    study = MedVTABTables(**settings, store=scratch / "planned")
    estimate, cores = study.cost().seconds, len(study.devices)
    ours = study_seconds(MedVTABTables, settings | {"store": scratch / backbone}, interface)
    trained = pd.read_csv(scratch / "out/runs.csv", index_col="key").seconds

    searches = [[run for runs in e.runs.values() for run in runs] for e in study.entries]
    jobs = [search[0].job() for search in searches]
    outcomes = plain_loop.on_each_core(jobs, cores)
    store, plain, right = MedVTABTables(**settings, store=scratch / backbone).store, 0.0, []
    for search, job, (predicted, seconds, _) in zip(searches, jobs, outcomes, strict=True):
        plain += (share := len(search) * seconds / cores)
        right.append(
            [np.mean(p == job.test.targets) for p in (store.predicted(job.key), predicted)]
        )
        if interface == "Python":
            report(f"`{job.model.method}`", trained[[r.key for r in search]].sum() / cores, share)
    note = "accuracy {:.2f}, plain {:.2f}; estimated {:.0f} s".format(*np.mean(right, 0), estimate)
    report(f"All methods, {backbone}, {len(study.runs)} runs, {interface}", ours, plain, note)


def run(scratch: Path) -> None:
    sizes = {"max_train_images": 64, "max_validation_images": 16, "max_test_images": 32}
    data = digits(scratch / "digits", 12, side=112)
    compare("vit-tiny", "Python", scratch, data=data, epochs=3, **sizes)
    sizes |= {"max_train_images": 32, "image_size": 56, "seeds": [1]}
    compare("dinov2-small", "papermill", scratch, data=data, epochs=3, **sizes)
