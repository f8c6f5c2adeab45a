"""Invented datasets and results."""

import gzip
import struct
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import torch
from PIL import Image

from medlib.data import assembly
from medlib.data.pixels import Pixels
from medlib.data.shards import INDEX
from medlib.grid.study import GridStudy
from medlib.handover import Handover
from medlib.recipe import Preprocessing
from medlib.store import Record
from medlib.train import loop, restoring
from medlib.train.turns import finish

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("medlib")
LABELS, DOMAINS = ("cyst", "mass", "normal"), ("axial", "coronal")


class AnyGrid(GridStudy):
    """`your_grid`, less the model that it ends by saving."""

    name = "any_grid"


def train(job):
    """Its logits by split, and its record."""
    return finish([loop.train(job, CPU)], CPU)[0]


def cached_features(store):
    return sum(len(np.load(path)) for path in Path(store).glob("features/*/*.npy"))


def save_model(job, folder):
    """Its weights alone, from a training that kept them."""
    restoring.export(CPU, folder, Handover(), None, job)


def striped_image(label_number, rng, side=28):
    """Noise with a bright band whose height tells the class."""
    pixels = rng.integers(0, 120, (side, side), np.uint8)
    band = side // 4
    pixels[label_number % 4 * band :][:band] += 130
    return pixels


def grid_rows(train=12, test=4, labels=LABELS, domains=DOMAINS, sizes=None):
    """`sizes[label, domain]` overrides (train, test) for one cell."""
    return pd.DataFrame(
        {"label": label, "domain": domain, "split": split}
        for label in labels
        for domain in domains
        for split, count in zip(
            ("train", "test"), (sizes or {}).get((label, domain), (train, test)), strict=True
        )
        for _ in range(count)
    )


def write_table(folder, rows=None):
    """Draw an image for each row, and return the table's path."""
    rows = grid_rows() if rows is None else rows
    (folder / "images").mkdir(parents=True)
    rng = np.random.default_rng(0)
    paths = [f"images/{number}.png" for number in range(len(rows))]
    for path, number in zip(paths, pd.factorize(rows.iloc[:, 0])[0], strict=True):
        Image.fromarray(striped_image(number, rng)).save(folder / path)
    rows.assign(path=paths).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def manifest_of(rows, digests=None):
    """A manifest with no pixels behind it. Equal `digests` stand for identical images."""
    digests = np.arange(len(rows)) if digests is None else digests
    index = np.zeros(len(rows), INDEX)
    index["source"], index["digest"] = range(len(rows)), np.column_stack([digests, digests])
    return assembly.manifest_of("invented", rows, Pixels(Path(), index, Preprocessing(), {}))


def store_predictions(study, predict, validation_score=lambda run: 0.5, skip=()):
    """Fill the store with `predict(run, targets)` in place of trainings."""
    for key, run in study.runs.items():
        if key not in skip:
            predicted = predict(run, run.selection.test.examples().targets)
            history = [{"loss": 1.0, "validation_score": validation_score(run)}]
            classes = {"test": predicted, "validation": run.selection.validation.examples().targets}
            logits = {split: np.eye(len(run.selection.classes))[c] for split, c in classes.items()}
            sizes = {"trainable": 5, "head": 1, "backbone": 9, "width": 2, "peak_bytes": 1}
            record = Record(history, 1, 1.0, sizes, {"hardware": "none"})
            study.store.save(key, logits, record)


SMALL_ORGANS = {view: {"train": [6] * 11, "val": [2] * 11, "test": [2] * 11} for view in "acs"}


def write_mnist(folder, train=16, test=3):
    """Noise in MNIST's four gzipped IDX files, with so many of each digit."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for part, count in ("train", train), ("t10k", test):
        images = rng.integers(0, 256, (10 * count, 28, 28), np.uint8)
        labels = np.tile(np.arange(10, dtype=np.uint8), count)
        for kind, array in ("images", images), ("labels", labels):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            path = folder / f"{part}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))
    return folder


CAPTION_LAYOUTS = {
    "ImageCLEFmedical Caption 2022": (
        "0a1b-2c_ImageCLEFmedCaption_2022_concept_detection_{}.csv", "ID\tcuis", "{}"
    ),
    "ImageCLEFmedical Caption 2023": (
        "ImageCLEFmedical_Caption_2023_concept_detection_{}_labels.csv", "ID\tcuis", "{}_images"
    ),
    "ROCOv2": ("{}_concepts.csv", "ID,CUIs", "{0}_images/{0}"),
}  # fmt: skip
PELVIS, STOMACH, STOMACH_TOO, LIVER = "C0030797", "C0038351", "C3714551", "C0023884"
CT, XRAY, PET = "C0040405", "C1306645", "C0032743"


def write_captions(folder, release):
    """A split has 8 images in each of four cells, 1 of PET in training, and 4 to leave out."""
    pattern, header, image_folder = CAPTION_LAYOUTS[release]
    rng = np.random.default_rng(0)
    kept = [
        [PELVIS, CT],
        [XRAY, LIVER, PELVIS],
        [CT, STOMACH, STOMACH_TOO],
        [STOMACH_TOO, XRAY],
    ] * 8
    left_out = [[CT, LIVER], [PELVIS], [PELVIS, STOMACH, CT], [PELVIS, CT, PET]]
    for split in ("train", "valid", "test")[: 2 + (release == "ROCOv2")]:
        images = folder / image_folder.format(split)
        images.mkdir(parents=True)
        lines = [header]
        for number, cuis in enumerate(kept + left_out + [[PET, PELVIS]] * (split == "train")):
            pixels = striped_image(PELVIS in cuis, rng, 48)[:, :40]
            Image.fromarray(pixels).save(images / f"{split}_{number}.jpg")
            lines.append(f"{split}_{number}{header[2]}{';'.join(cuis)}")
        (folder / pattern.format(split)).write_text("\n".join(lines))
    return folder


def patient_rows(patients):
    """Four images of each class for each patient, but every fourth patient is healthy."""
    return pd.DataFrame(
        {"label": label, "patient": f"p{patient}"}
        for patient in range(patients)
        for label in ["healthy"] * 4 + ["infected" if patient % 4 else "healthy"] * 4
    )


def write_dicom(path, pixels, **fields):
    """One frame (rows, columns) or several, of 16-bit grey."""
    header = pydicom.Dataset()
    header.SOPClassUID, header.Modality = pydicom.uid.CTImageStorage, "CT"
    header.set_pixel_data(np.asarray(pixels, np.uint16), "MONOCHROME2", 16)
    for keyword, value in fields.items():
        setattr(header, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, volume, plane=(1, 0, 0, 0, 1, 0), step=1, **fields):
    """Slices along the plane's normal, under names that are out of order."""
    normal = np.cross(plane[:3], plane[3:])
    for index, pixels in enumerate(volume):
        write_dicom(
            folder / f"{index * 7 % 101}.dcm",
            pixels,
            **{"SeriesInstanceUID": "1.2.3", "PixelSpacing": [1, 1]} | fields,
            ImageOrientationPatient=list(plane),
            ImagePositionPatient=(normal * index * step).tolist(),
        )
    return folder


def write_nifti(path, volume, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(
        nibabel.Nifti1Image(volume.astype(np.int16), np.eye(4) if affine is None else affine), path
    )
    return path
