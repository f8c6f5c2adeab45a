"""Two classifiers that a researcher would write in an afternoon, with timm and scikit-learn.

Both read the images afresh, use every core, and are given medlib's splits.
"""

import math
import time

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.nn import functional
from torchvision.transforms import v2

from medlib.data.manifest import SPLITS, Manifest
from medlib.squares import Squares

SIDE, BATCH = 112, 32
Splits = dict[str, tuple[torch.Tensor, np.ndarray]]
normalise = v2.Compose(
    [v2.ToDtype(torch.float32, True), v2.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)]
)


def splits_of(manifest: Manifest) -> Splits:
    pixels, splits = Squares(manifest.pixels), {}
    for split in SPLITS:
        rows = manifest.split_rows[split]
        images = (Image.fromarray(pixels[at].squeeze()) for at in manifest.rows.position[rows])
        squares = np.stack([image.convert("RGB").resize((SIDE, SIDE)) for image in images])
        splits[split] = torch.tensor(squares).permute(0, 3, 1, 2), manifest.targets[rows]
    return splits


@torch.no_grad()
def outputs(network: torch.nn.Module, images: torch.Tensor) -> np.ndarray:
    return torch.cat([network.eval()(normalise(batch)) for batch in images.split(BATCH)]).numpy()


def frozen_head(splits: Splits) -> np.ndarray:
    """Test predictions of a class-weighted logistic regression, its penalty set on validation."""
    name = "vit_small_patch14_dinov2.lvd142m"
    network = timm.create_model(name, pretrained=True, num_classes=0, img_size=SIDE)
    features = {split: outputs(network, images) for split, (images, _) in splits.items()}
    heads = [
        make_pipeline(
            StandardScaler(), LogisticRegression(C=strength, class_weight="balanced", max_iter=1000)
        ).fit(features["train"], splits["train"][1])
        for strength in (0.001, 0.01, 0.1, 1)
    ]
    seen, truth = features["validation"], splits["validation"][1]
    best = max(heads, key=lambda head: balanced_accuracy_score(truth, head.predict(seen)))
    return best.predict(features["test"])


def tuned_cnn(splits: Splits, seconds: float) -> np.ndarray:
    """Test predictions of MobileNetV3, trained for so long with classes drawn evenly.

    Its rate follows a cosine over that time, and validation keeps the best of five checkpoints.
    """
    torch.manual_seed(0)
    images, targets = splits["train"][0], torch.tensor(splits["train"][1])
    counts = targets.bincount()
    network = timm.create_model(
        "mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=len(counts)
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    augment = v2.Compose([v2.RandomResizedCrop(SIDE, (0.7, 1)), v2.RandomHorizontalFlip()])
    start, best = time.perf_counter(), (-1.0, {})
    for fifth in range(1, 6):
        network.train()
        while (done := (time.perf_counter() - start) / seconds) < fifth / 5:
            rate = 1e-3 * min(20 * done, (1 + math.cos(math.pi * done)) / 2)
            optimizer.param_groups[0]["lr"] = rate
            rows = torch.multinomial(1 / counts[targets], BATCH, replacement=True)
            batch = normalise(torch.stack([augment(image) for image in images[rows]]))
            optimizer.zero_grad()
            functional.cross_entropy(network(batch), targets[rows]).backward()
            optimizer.step()
        called = outputs(network, splits["validation"][0]).argmax(axis=1)
        if (score := balanced_accuracy_score(splits["validation"][1], called)) >= best[0]:
            best = score, {name: value.clone() for name, value in network.state_dict().items()}
    network.load_state_dict(best[1])
    return outputs(network, splits["test"][0]).argmax(axis=1)
