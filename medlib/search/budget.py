"""How much arithmetic a search may do, and what a model costs. Both are in TFLOP, never seconds."""

import math
from dataclasses import dataclass
from functools import cache

from safetensors import safe_open

from medlib.experiment.parameters import Values
from medlib.models.backbones import WEIGHTS, read_config
from medlib.models.methods import BUILT
from medlib.spec import Backbone, ModelSpec

# Per weight, a CNN does about as much as a ViT with patches of this side.
CNN_PATCH = 16
# A training image against a predicted one, by how far back the gradients of weights are needed.
ALL_WEIGHTS, FEW_WEIGHTS, TOP_ONLY = 3.3, 2.4, 1.2

_SMALL: Values = {"backbone": "vit-tiny", "frozen_backbone": "dinov2-small", "batch_size": 16}
_SMALL |= {"side_backbone": "mobilenetv3_large_100.ra_in1k", "search_rates": False}
_LARGE: Values = {"backbone": "dinov2-small", "frozen_backbone": "dinov2", "batch_size": 64}
_LARGE |= {"side_backbone": "resnet50.a1_in1k", "search_rates": True, "image_size": 224}
# By the kind of device, then by preset. A core of a 2021 processor does 5 TFLOP a minute.
SCALES: dict[str, dict[str, Values]] = {
    "cpu": {
        "quick": _SMALL | {"budget": 12, "image_size": 96},
        "laptop": _SMALL | {"budget": 80, "image_size": 112},
        "paper": _SMALL | {"budget": 2000, "image_size": 224, "search_rates": True},
    },
    "gpu": {
        "quick": _LARGE | {"budget": 1000},
        "laptop": _LARGE | {"budget": 6000},
        "paper": _LARGE | {"budget": 60000, "backbone": "dinov2"},
    },
}


@dataclass(frozen=True)
class Price:
    """Of one image."""

    predicted: float
    trained: float

    @classmethod
    def of(cls, model: ModelSpec, side: int) -> "Price":
        prompts = float(dict(model.options).get("length", 0))
        forward = 2e-12 * sum(_weights(b) * (_tokens(b, side) + prompts) for b in model.backbones)
        if BUILT[model.method].cached:
            return cls(forward, TOP_ONLY * forward)
        return cls(
            forward, forward * (ALL_WEIGHTS if model.method in ("full", "cnn") else FEW_WEIGHTS)
        )


def _tokens(backbone: Backbone, side: int) -> int:
    patch = read_config(backbone.folder).get("vit", {}).get("patch", CNN_PATCH)
    return 1 + round(side / patch) ** 2


@cache
def _weights(backbone: Backbone) -> int:
    with safe_open(backbone.folder / WEIGHTS, "numpy") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
