"""Classify images with a saved model, preprocessed as its training images were."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from medlib import metrics
from medlib.data.manifest import LABEL_SEPARATOR
from medlib.data.pixels import decode_files, refuse
from medlib.data.readers.decode import files_under, is_dicom, is_image
from medlib.data.readers.folders import NOT_AN_IMAGE
from medlib.errors import InputError, notify
from medlib.models.saved import SavedModel, load_model
from medlib.spec import first_slices
from medlib.train.batches import prediction_batch, prepare
from medlib.train.processor import fast_products

Inputs = str | Path | Iterable[str | Path]


def predict(model: str | Path, images: Inputs) -> pd.DataFrame:
    """A row for each image or volume: `path`, `label`, and each class's probability.

    A folder stands for every image under it. Where an image may have several labels, `label`
    joins those whose probability is over one half. Each file that is passed over is named with
    the reason. If any cannot be read, `UnreadInputs` has the others' rows.
    """
    return predict_with(load_model(Path(model).expanduser(), best_device()), images)


def best_device(asked: str = "auto") -> torch.device:
    return torch.device(
        asked if asked != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    )


@torch.no_grad()
@fast_products()
def logits_of(saved: SavedModel, squares: Iterator[np.ndarray]) -> np.ndarray:
    device, side = next(saved.classifier.parameters()).device, saved.preprocessing.image_size
    outputs = [np.empty((0, len(saved.classes)), np.float32)]
    while batch := list(itertools.islice(squares, prediction_batch(saved.preprocessing, device))):
        pixels = torch.from_numpy(
            np.stack([np.broadcast_to(one, (side, side, 3)) for one in batch])
        )
        logits = saved.classifier.eval()(prepare(pixels.to(device), saved.preprocessing))
        outputs.append(logits.cpu().numpy())
    return np.concatenate(outputs)


def predict_with(saved: SavedModel, images: Inputs) -> pd.DataFrame:
    given = [images] if isinstance(images, str | Path) else list(images)
    # A blank would stand for the whole working folder.
    if blank := [at for at, one in enumerate(given, 1) if pd.isna(one) or not str(one).strip()]:
        raise InputError(f"Path {blank[0]} of {len(given)} is blank.")
    paths, skipped, problems = _sources([Path(one).expanduser() for one in given])
    if not paths:
        refuse(problems)
        raise InputError("There is no image to classify.")
    named: list[str] = []
    volumes = []

    def squares() -> Iterator[np.ndarray]:
        for path, decoded in zip(paths, decode_files(paths, saved.preprocessing), strict=True):
            if isinstance(decoded, Exception):
                problems[path] = str(decoded)
                continue
            skipped.update(decoded.skipped)
            for name, slices in decoded.scans.items():
                named.append(name)
                for image in slices:
                    volumes.append(len(named))
                    yield image.image

    logits = logits_of(saved, squares())
    for path in sorted(skipped.keys() - set(paths)):
        notify(f"Passed over {path}: {skipped[path]}.")

    logits = metrics.by_volume(logits, np.array(volumes))
    table = _table(named, logits[first_slices(np.array(volumes))], saved)
    try:
        refuse(problems)
    except InputError as error:
        raise UnreadInputs(str(error), table) from None
    return table


class UnreadInputs(InputError):
    """`table` has the predictions for the inputs that could be read."""

    def __init__(self, message: str, table: pd.DataFrame) -> None:
        super().__init__(message)
        self.table = table


def _table(paths: list[str], logits: np.ndarray, saved: SavedModel) -> pd.DataFrame:
    classes = np.array(saved.classes)
    if saved.multi_label:
        labels = [LABEL_SEPARATOR.join(classes[row > 0]) for row in logits]
    else:
        labels = classes[logits.argmax(axis=1)].tolist()
    table = pd.DataFrame({"path": paths, "label": labels})
    headers = [f"{name} (class)" if name in table else name for name in saved.classes]
    chances = pd.DataFrame(metrics.probabilities(logits, saved.multi_label), columns=headers)
    return pd.concat([table, chances], axis=1)


def _sources(given: list[Path]) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """The files and DICOM folders to decode, the files passed over, and the folders with none."""
    paths, problems = [], {}
    skipped: dict[str, str] = {}
    for item in given:
        if not item.is_dir():
            paths.append(str(item))
            continue
        files = files_under(item)
        pictures = [path for path in files if is_image(path) and not is_dicom(path)]
        # DICOM files are read a folder at a time, which makes volumes of their series.
        folders = {str(Path(path).parent) for path in filter(is_dicom, filter(is_image, files))}
        series = [f for f in folders if folders.isdisjoint(map(str, Path(f).parents))]
        paths += sorted(pictures + series, key=lambda path: Path(path).parts)
        skipped |= dict.fromkeys((path for path in files if not is_image(path)), NOT_AN_IMAGE)
        if not (pictures or series):
            problems[str(item)] = "it holds no image"
    return paths, skipped, problems
