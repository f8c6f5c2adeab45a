"""Decoding beside ImageFolder, and the audit beside CleanVision, each from an empty store."""

import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.measure import BIN, command, report
from medlib.data.pixels import PixelCache
from medlib.data.readers import polymnist
from medlib.data.readers.folders import read_class_folders
from medlib.recipe import Preprocessing
from medlib.store import Store

LARGE_JPEGS, LARGE_SIZE, PER_FOLDER = 300, (3000, 2000), 1000
MOST_FOR_CLEANVISION = 20_000
REOPEN = """
import sys, time; from pathlib import Path
from medlib.data.readers.sources import Columns, open_for_audit
start = time.perf_counter(); open_for_audit(Path(sys.argv[1]), Columns(), Path(sys.argv[2]))
print(time.perf_counter() - start)
"""
CLEANVISION = """
import sys; from cleanvision import Imagelab
Imagelab(sys.argv[1]).find_issues({"exact_duplicates": {}, "near_duplicates": {}}, verbose=False)
"""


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
    store = scratch / "store"
    printed, seconds, gigabytes = command(
        BIN / "medlib", "audit", scratch, "--json", "--store", store
    )
    reopened = float(command(sys.executable, "-c", REOPEN, scratch, store)[0])
    plain = None
    if count <= MOST_FOR_CLEANVISION:
        plain = command(sys.executable, "-c", CLEANVISION, scratch / "images")[1]
    found = f"{len(json.loads(printed)['leaked_images']):,} of {len(folders):,} twins found"
    note = f"{gigabytes:.2f} GB; {found}; reopens in {reopened:.1f} s"
    report(f"Auditing {count:,} images, `medlib audit`", seconds, plain, note)


def large_jpegs(scratch: Path) -> None:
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
    what = f"Decoding {len(images)} JPEGs of 3000 x 2000 to 224 px, Python"
    report(what, time.perf_counter() - middle, middle - start)


def run(scratch: Path) -> None:
    large_jpegs(scratch / "large")
    for count in os.environ.get("AUDITED_IMAGES", "5000 100000").split():
        at_scale(int(count), scratch / count)
