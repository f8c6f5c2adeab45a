"""How far an image lies from a model's training images, in the features that its head reads.

The distance is Mahalanobis's between directions: along the training features' main axes, and with
one spread for all that is left.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from torch import Tensor, nn

from medlib.models.classifier import Classifier

MOST_AXES, LEAST_VARIANCE = 64, 1e-8
# The share of images like the validation split's that lie over the limit.
FLAGGED_SHARE = 0.02
# With fewer validation images, over a twentieth of familiar ones would be over their largest.
FEWEST_IMAGES = 19


@contextmanager
def head_inputs(model: Classifier) -> Iterator[list[np.ndarray]]:
    """Gathers each batch's features. A network with no linear layer offers its last one's."""
    layers = [part for part in model.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    head = model.new_head() if isinstance(model.new_head(), nn.Linear) else [model, *layers][-1]
    batches: list[np.ndarray] = []

    def gather(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        features = inputs[0].detach().float()
        features = features.flatten(2).mean(2) if features.ndim > 2 else features
        batches.append(nn.functional.normalize(features).cpu().numpy())

    with head.register_forward_pre_hook(gather):
        yield batches


def describe(train: np.ndarray, validation: np.ndarray) -> dict[str, np.ndarray]:
    """All that `distances` needs, with the `limit` that validation sets."""
    centre = train.mean(axis=0)
    _, lengths, axes = np.linalg.svd((train - centre).astype(float), full_matrices=False)
    count, variances = min(MOST_AXES, len(train) // 4, len(centre) // 2), lengths**2 / len(train)
    rest = variances[count:].sum() / (len(centre) - count)
    spreads = np.append(variances[:count], rest).clip(min=LEAST_VARIANCE)
    familiar = {"centre": centre, "axes": axes[:count].astype(np.float32), "variances": spreads}
    found = np.sort(distances(familiar, validation))[::-1]
    place = max(int(FLAGGED_SHARE * (len(found) + 1)), 1) - 1
    return familiar | {"limit": found[place : place + 1].copy()}


def distances(familiar: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    offsets = (features - familiar["centre"]).astype(float)
    along = offsets @ familiar["axes"].T
    rest = ((offsets - along @ familiar["axes"]) ** 2).sum(axis=1)
    return np.column_stack([along**2, rest]) @ (1 / familiar["variances"])
