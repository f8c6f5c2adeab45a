"""From uint8 squares to a network's input, the same in training, in `predict` and in ONNX."""

import torch
from torch import Tensor
from torch.nn import functional

from medlib.recipe import Preprocessing

# Larger batches predict no faster and only take memory.
PREDICTION_PIXELS = {"cpu": 256 * 32 * 32, "cuda": 2048 * 32 * 32}


def prediction_batch(preprocessing: Preprocessing, device: torch.device) -> int:
    return max(8, PREDICTION_PIXELS[device.type] // preprocessing.input_size**2)


def prepare(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """From 0 to 255 (batch, side, side, channels) to [0, 1] (batch, channels, input, input)."""
    images = pixels.permute(0, 3, 1, 2).float()
    if preprocessing.scale_by_maximum:
        images /= images.amax(dim=(1, 2, 3), keepdim=True).clamp_(min=1)
    else:
        images /= 255
    if images.shape[-1] == preprocessing.input_size:
        return images
    return functional.interpolate(images, preprocessing.input_size, mode="bilinear")
