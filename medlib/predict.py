"""Classify images with a saved model, preprocessed as its training images were."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from medlib import metrics
from medlib.data.decode import is_dicom
from medlib.data.folders import images_under
from medlib.data.manifest import LABEL_SEPARATOR
from medlib.data.pixels import decode_files, refuse
from medlib.errors import InputError
from medlib.models.saved import load_model
from medlib.spec import first_slices
from medlib.train.batches import prediction_batch, prepare
from medlib.train.processor import fast_products


@torch.no_grad()
@fast_products()
def predict(model: str | Path, images: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """A row for each image or volume: `path`, `label`, and each class's probability.

    A folder stands for every image under it. Where an image may have several labels, `label`
    joins those whose probability is over one half.
    """
    given = [Path(i).expanduser() for i in ([images] if isinstance(images, str | Path) else images)]
    paths = [path for item in given for path in _sources(item)]
    if not paths:
        raise InputError("There is no image to classify.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    saved = load_model(Path(model).expanduser(), device)
    side, size = saved.preprocessing.image_size, prediction_batch(saved.preprocessing, device)
    named, volumes, problems = [], [], {}

    def squares() -> Iterator[np.ndarray]:
        for path, decoded in zip(paths, decode_files(paths, saved.preprocessing), strict=True):
            if isinstance(decoded, Exception):
                problems[path] = str(decoded)
                continue
            for _, slices in itertools.groupby(decoded, lambda image: (image.volume, image.file)):
                images = list(slices)
                named.append(images[0].file or path)
                for image in images:
                    volumes.append(len(named))
                    yield np.broadcast_to(image.image, (side, side, 3))

    outputs, stream = [], squares()
    while batch := list(itertools.islice(stream, size)):
        pixels = torch.from_numpy(np.stack(batch)).to(device)
        outputs.append(saved.classifier(prepare(pixels, saved.preprocessing)).cpu().numpy())
    refuse(problems)

    logits = metrics.by_volume(np.concatenate(outputs), np.array(volumes))
    logits, classes = logits[first_slices(np.array(volumes))], np.array(saved.classes)
    if saved.multi_label:
        labels = [LABEL_SEPARATOR.join(classes[row > 0]) for row in logits]
    else:
        labels = classes[logits.argmax(axis=1)].tolist()
    chances = pd.DataFrame(metrics.probabilities(logits, saved.multi_label), columns=saved.classes)
    return pd.concat([pd.DataFrame({"path": named, "label": labels}), chances], axis=1)


def _sources(path: Path) -> list[str]:
    """A folder that itself holds DICOM files is read as series, as its subfolders are."""
    if not path.is_dir():
        return [str(path)]
    found = images_under(path)
    slices = {p for p in images_under(path, recursive=False) if is_dicom(p)}
    return [str(path)] if slices and slices == set(found) else found
