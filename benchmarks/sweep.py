"""Time a grid study beside the plain loop: `python -m benchmarks.sweep [name=value ...]`.

The settings are those of the authors' reference figures; arguments override them. medlib is
charged for everything, from an empty store to written tables. The plain loop runs one seed's
trainings on all threads before it and as one process a core after it, and is charged for neither
start-up nor loading nor idle cores.
"""

import multiprocessing
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil

from benchmarks import plain_loop
from medlib.data.grid import POOLED, spread_cells
from medlib.studies import YourGrid

warnings.filterwarnings("ignore", "y_pred contains classes not in y_true")

SETTINGS = {
    "preset": "laptop",
    "sampling_percents": [25],
    "ood_levels": [0, 100],
    "leaks": "keep",
    "device": "cpu",
}


def time_plain(study: YourGrid, processes: int, threads: int) -> tuple[float, float]:
    """Training images a second, and the mean test accuracy of the first seed's trainings."""
    runs = [run for run in study.runs.values() if run.seed == study.parameters.seeds[0]]
    jobs = [run.job() for run in sorted(runs, key=lambda run: -run.image_passes)]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(partial(plain_loop.train, threads=threads), jobs)
        predictions, seconds = zip(*outcomes, strict=True)
    right = [np.mean(p == job.test.targets) for p, job in zip(predictions, jobs, strict=True)]
    return processes * sum(run.image_passes for run in runs) / sum(seconds), float(np.mean(right))


def watch_memory(peaks: list[int], stop: threading.Event) -> None:
    while not stop.wait(0.5):
        try:
            peaks += [child.memory_info().rss for child in psutil.Process().children()]
        except psutil.NoSuchProcess:
            continue


def main(settings: dict, folder: str) -> None:
    def study(name: str) -> YourGrid:
        return YourGrid(**settings, store=f"{folder}/{name}", out=f"{folder}/out")

    manifest = study("plain").manifest
    settings.setdefault("cells", [manifest.cell_names(c) for c in spread_cells(manifest, 3)])
    baseline = study("plain")
    cores = len(baseline.devices)
    plain = {f"plain loop, {cores} threads": time_plain(baseline, 1, cores)}

    peaks, stop = [0], threading.Event()
    threading.Thread(target=watch_memory, args=(peaks, stop), daemon=True).start()
    start = time.perf_counter()
    tuned = study("tuned")
    results = tuned.run()
    speed = sum(run.image_passes for run in tuned.runs.values()) / (time.perf_counter() - start)
    stop.set()
    plain[f"plain loop, {cores} processes"] = time_plain(baseline, cores, 1)

    right = [
        np.mean(tuned.store.predicted(key) == run.job().test.targets)
        for key, run in tuned.runs.items()
        if run.seed == tuned.parameters.seeds[0]
    ]
    print(f"\n{tuned.title}\n{'':26}images/s  medlib's lead  mean test accuracy, first seed")
    for name, (rate, accuracy) in (plain | {"medlib": (speed, np.mean(right))}).items():
        print(f"{name:26}{rate:8,.0f}{speed / rate:14.2f}x{accuracy:20.3f}")
    print(f"Peak memory of a worker: {max(peaks) / 1e9:.2f} GB")
    scores = results.scores
    held_out = scores[scores.ood_level == 100].groupby(["model", "held_label", "held_domain"])
    print(f"\nRecall at level 100:\n{held_out.ood_accuracy.mean().round(3).to_string()}")
    # The held cell and the other cells together are the whole grid.
    pooled = scores[(scores.model == POOLED) & (scores.ood_level == 0)].groupby("seed").first()
    cells = np.count_nonzero(manifest.counts["test"])
    recall = (pooled.ood_accuracy + (cells - 1) * pooled.id_accuracy) / cells
    print(f"\nPooled model's mean cell recall at level 0: {recall.mean():.3f}")
    print(recall.round(3).to_string())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(SETTINGS | dict(argument.split("=", 1) for argument in sys.argv[1:]), scratch)
