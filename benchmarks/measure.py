"""What the benchmarks share: inputs that need no download, timers, and a line for each result."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from medlib.data.pixels import PixelCache
from medlib.data.readers import polymnist
from medlib.data.selection import Shuffle
from medlib.recipe import Preprocessing
from medlib.squares import Squares
from medlib.store import Store

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent


def digits(folder: Path, per_cell: int, mode: str = "RGB", side: int = 28) -> Path:
    """A table of PNG files: four digits on three backgrounds, split 3 : 1 : 1."""
    cache = PixelCache(Store(folder.parent / "generated"), Preprocessing())
    manifest = polymnist.built_in(cache).narrowed(list("2357"), ["m0", "m1", "m2"])
    quotas = {"train": per_cell, "validation": per_cell // 3, "test": per_cell // 3}
    chosen = [
        Shuffle(manifest, split, 0).take(np.array(n)).indices() for split, n in quotas.items()
    ]
    rows, pixels = manifest.rows.loc[np.concatenate(chosen)], Squares(manifest.pixels)
    folder.mkdir()
    for position in rows.position:
        image = Image.fromarray(pixels[position]).convert(mode).resize((side, side))
        image.save(folder / f"{position}.png")
    table = pd.DataFrame(rows, columns=["label", "domain", "split"])
    table.assign(path=rows.position.astype(str) + ".png").to_csv(folder / "labels.csv", index=False)
    return folder


def command(*words: object) -> tuple[str, float, float]:
    """What it printed, its seconds, and the peak gigabytes of its largest process."""
    # A child starts with its parent's peak, so a small process stands between them.
    measured = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", measured, *map(str, words)],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    if done.returncode:
        sys.exit(done.stderr)
    printed, _, last = done.stdout.rstrip().rpartition("\n")
    seconds, kilobytes = map(float, last.split())
    return printed, seconds, kilobytes / 1e6


def study_seconds(study: type, settings: dict, interface: str) -> float:
    """From nothing in memory to written tables, and through papermill to a finished page."""
    if interface == "papermill":
        page, parameters = (
            Path(settings["store"]).with_suffix(".ipynb"),
            json.dumps(settings, default=str),
        )
        return command(BIN / "papermill", f"notebooks/{study.name}.py", page, "-y", parameters)[1]
    start = time.perf_counter()
    study(**settings).run()
    return time.perf_counter() - start


def report(what: str, ours: float, plain: float | None, note: str = "") -> None:
    """A row of a Markdown table."""
    against = f"{plain:,.1f} | {plain / ours:.2f}x" if plain else "|"
    print(f"| {what} | {ours:,.{1 + (ours < 1)}f} | {against} | {note} |", flush=True)
