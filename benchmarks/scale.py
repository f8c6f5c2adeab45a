"""A long CT series beside SimpleITK, a table that grows, and a thousand classes."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import SimpleITK
from PIL import Image

from benchmarks.measure import report
from benchmarks.search import page
from medlib.data.readers.decode import decode
from medlib.recipe import Preprocessing
from medlib.studies import YourTask

SLICES, ROWS, CLASSES = 500, 10_000, 1000


def series(folder: Path) -> None:
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(0, 2000, (512, 512), np.int16)
    for number in range(SLICES):
        header = pydicom.dcmread(pydicom.examples.get_path("ct"))
        header.set_pixel_data(np.roll(pixels, number), "MONOCHROME2", 16)
        header.ImagePositionPatient, header.InstanceNumber = [0, 0, number], number
        header.save_as(folder / f"{number}.dcm")
    times = []
    for _ in range(3):
        start = time.perf_counter()
        decode(str(folder), Preprocessing(224, window="lung"))
        middle = time.perf_counter()
        SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
        times.append((middle - start, time.perf_counter() - middle))
    report(f"A CT series of {SLICES} slices, beside SimpleITK", *np.median(times, axis=0))


def write_images(folder: Path, labels: np.ndarray, side: int) -> pd.DataFrame:
    """Each has its class's coarse pattern, under one of its own."""
    folder.mkdir()
    for number, label in enumerate(labels):
        seeds = [0, label], [1, number]
        shared, own = (
            np.random.default_rng(s).integers(0, 128, (8, 8, 3), np.uint8) for s in seeds
        )
        Image.fromarray(shared + own).resize((side, side)).save(folder / f"{number}.jpg")
    return pd.DataFrame({"path": [f"{n}.jpg" for n in range(len(labels))], "label": labels})


def growth(folder: Path) -> None:
    """Reading the table and its audit are timed, and a head's one epoch with its features."""
    rows, costs = write_images(folder, np.arange(ROWS * 101 // 100) % 4, 450), []
    settings = {"methods": ["linear"], "max_train_images": "all", "augment": False, "epochs": 1}
    for count in ROWS, len(rows):
        rows[:count].to_csv(folder / "labels.csv", index=False)
        start = time.perf_counter()
        study = YourTask(**settings, data=folder, store=folder.parent / "store", device="cpu")
        assert study.manifests
        decoded = time.perf_counter()
        trained = study.train().runs.seconds.sum()
        files = (
            path
            for name in ("pixels", "features")
            for path in (study.store.root / name).rglob("*.*")
        )
        costs.append((decoded - start + trained, sum(path.stat().st_size for path in files)))
    (first, before), (second, after) = costs
    note = f"{(after - before) / 1e6:.1f} MB more, after {before / 1e6:.0f} MB"
    report(f"Reading and embedding 1% more than {ROWS:,} rows, beside those", second, first, note)


def classes(folder: Path) -> None:
    write_images(folder, np.arange(10 * CLASSES) % CLASSES, 64).to_csv(
        folder / "labels.csv", index=False
    )
    print(f"{CLASSES:,} classes: {page(folder, data=folder / 'labels.csv')}")


def run(scratch: Path) -> None:
    scratch.mkdir(exist_ok=True)
    for part in series, growth, classes:
        part(scratch / part.__name__)
