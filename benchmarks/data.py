"""Time decoding, reopening and auditing: `python -m benchmarks.data [COUNT ...] [FOLDER ...]`.

A count makes a table of that many small images. A folder is audited beside CleanVision, which you
install yourself. The audits run as the `medlib` command, each from an empty store.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from PIL import Image

from medlib.data import polymnist
from medlib.data.folders import read_class_folders
from medlib.data.pixels import PixelCache
from medlib.spec import Preprocessing
from medlib.store import Store

LARGE_JPEGS, LARGE_SIZE, PER_FOLDER = 300, (3000, 2000), 1000
REOPEN = """
import sys, time; from pathlib import Path
from medlib.data.sources import Columns, open_for_audit
start = time.perf_counter(); open_for_audit(Path(sys.argv[1]), Columns(), Path(sys.argv[2]))
print(time.perf_counter() - start)
"""
CLEANVISION = """
import sys; from cleanvision import Imagelab
Imagelab(sys.argv[1]).find_issues({"exact_duplicates": {}, "near_duplicates": {}}, verbose=False)
"""


def run(*command: object) -> tuple[str, float, float]:
    """What it printed, its seconds, and its peak gigabytes."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[:2]} failed")
    return printed, time.perf_counter() - start, usage.ru_maxrss / 1e6


def audit(data: Path, store: Path) -> tuple[str, float, float]:
    return run(Path(sys.executable).with_name("medlib"), "audit", data, "--json", "--store", store)


def write_small(folder: Path) -> None:
    """Smooth noise, whose last image mirrors its first."""
    folder.mkdir(parents=True)
    noise = np.random.default_rng(int(folder.name)).integers(0, 256, (PER_FOLDER, 8, 8), np.uint8)
    noise[-1] = noise[0, :, ::-1]
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).resize((64, 64)).save(folder / f"{number}.jpg")


def at_scale(count: int, scratch: Path) -> None:
    folders = [scratch / "images" / str(number) for number in range(count // PER_FOLDER)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_small, folders))
    number = pd.Series(range(count))
    pd.DataFrame(
        {
            "path": [f"images/{n // PER_FOLDER}/{n % PER_FOLDER}.jpg" for n in number],
            "label": number % 2,
            "domain": number % 3,
            "split": np.where(number % PER_FOLDER < 0.8 * PER_FOLDER, "train", "test"),
        }
    ).to_csv(scratch / "labels.csv", index=False)
    printed, seconds, gigabytes = audit(scratch, scratch / "store")
    reopened = float(run(sys.executable, "-c", REOPEN, scratch, scratch / "store")[0])
    found = len(json.loads(printed)["leaked_images"])
    print(
        f"{count:,} images: first audit {seconds:.1f} s, {gigabytes:.2f} GB, {found} of "
        f"{len(folders)} planted twins; reopening {reopened:.1f} s"
    )


def large_jpegs(scratch: Path) -> None:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    for number, photograph in enumerate(polymnist.shipped_photographs()):
        large = np.asarray(Image.fromarray(photograph).resize(LARGE_SIZE), np.int16)
        grain = np.random.default_rng(0).integers(-6, 7, large.shape, np.int16)
        (folder := scratch / "images" / str(number)).mkdir(parents=True)
        Image.fromarray((large + grain).clip(0, 255).astype(np.uint8)).save(
            folder / "0.jpg", quality=90
        )
        for copy in range(1, LARGE_JPEGS // len(polymnist.PHOTOGRAPHS)):
            os.link(folder / "0.jpg", folder / f"{copy}.jpg")
    resize = transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()])
    images = datasets.ImageFolder(scratch / "images", resize)
    start = time.perf_counter()
    list(DataLoader(images, batch_size=10, num_workers=joblib.cpu_count()))
    middle = time.perf_counter()
    read_class_folders(scratch / "images", PixelCache(Store(scratch / "store"), Preprocessing(224)))
    plain, ours = middle - start, time.perf_counter() - middle
    times = f"ImageFolder {plain:.1f} s, medlib {ours:.1f} s, {plain / ours:.2f}x"
    print(f"{len(images)} large JPEGs: {times}")


def beside_cleanvision(folder: Path, scratch: Path) -> None:
    printed, ours, _ = audit(folder, scratch)
    _, theirs, _ = run(sys.executable, "-c", CLEANVISION, folder)
    leaked = len(json.loads(printed)["leaked_images"])
    print(f"{folder.name}: {leaked} leaked images in {ours:.1f} s; CleanVision took {theirs:.1f} s")


if __name__ == "__main__":
    # The JPEGs come last: a child's peak memory would count this process's torch.
    for argument in [*sys.argv[1:], ""]:
        with tempfile.TemporaryDirectory() as temporary:
            if argument.isdigit():
                at_scale(int(argument), Path(temporary))
            elif argument:
                beside_cleanvision(Path(argument), Path(temporary))
            else:
                large_jpegs(Path(temporary))
