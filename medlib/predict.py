"""Classify images with a saved model, preprocessed as its training images were."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from medlib import metrics
from medlib.data.folders import images_under
from medlib.data.manifest import LABEL_SEPARATOR
from medlib.data.pixels import decode_files
from medlib.errors import InputError
from medlib.models.saved import load_model
from medlib.train.batches import prediction_batch, prepare
from medlib.train.processor import fast_products


@torch.no_grad()
@fast_products()
def predict(model: str | Path, images: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """A row for each image: `path`, `label`, and each class's probability.

    A folder stands for every image under it. Where an image may have several labels, `label`
    joins those whose probability is over one half.
    """
    given = [Path(i).expanduser() for i in ([images] if isinstance(images, str | Path) else images)]
    paths = [path for item in given for path in (images_under(item) if item.is_dir() else [item])]
    if not paths:
        raise InputError("There is no image to classify.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    saved = load_model(Path(model).expanduser(), device)
    side, size = saved.preprocessing.image_size, prediction_batch(saved.preprocessing)

    outputs, waiting = [], []
    for number, (image, _) in enumerate(decode_files(paths, saved.preprocessing), 1):
        waiting.append(np.broadcast_to(image, (side, side, 3)))
        if len(waiting) == size or number == len(paths):
            pixels = torch.from_numpy(np.stack(waiting)).to(device)
            outputs.append(saved.classifier(prepare(pixels, saved.preprocessing)).cpu().numpy())
            waiting = []

    logits, classes = np.concatenate(outputs), np.array(saved.classes)
    if saved.multi_label:
        labels = [LABEL_SEPARATOR.join(classes[row > 0]) for row in logits]
    else:
        labels = classes[logits.argmax(axis=1)].tolist()
    chances = pd.DataFrame(metrics.probabilities(logits, saved.multi_label), columns=saved.classes)
    return pd.concat([pd.DataFrame({"path": map(str, paths), "label": labels}), chances], axis=1)
