"""From cached uint8 pixels to a network's input."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medlib.spec import Examples, Preprocessing


class Images:
    """One split's images, read from the cache a batch at a time, so they need not fit in memory."""

    def __init__(self, examples: Examples, device: torch.device) -> None:
        self.pixels = np.load(examples.pixels, mmap_mode="r")
        self.positions = examples.positions
        self.targets = torch.tensor(examples.targets, dtype=torch.long, device=device)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """uint8 (rows, side, side, channels)."""
        return torch.from_numpy(self.pixels[self.positions[rows.numpy()]]).to(self.targets.device)


def prepare(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """uint8 (batch, side, side, channels) to floats in [0, 1], (batch, channels, input, input)."""
    images = pixels.permute(0, 3, 1, 2).float()
    if preprocessing.scale_by_maximum:
        images /= images.amax(dim=(1, 2, 3), keepdim=True).clamp_(min=1)
    else:
        images /= 255
    if images.shape[-1] == preprocessing.input_size:
        return images
    return functional.interpolate(images, preprocessing.input_size, mode="bilinear")


def shift(pixels: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    """Move each image by up to `fraction` of its side along both axes, filling with black."""
    count, side = pixels.shape[:2]
    most = round(fraction * side)
    padded = functional.pad(pixels, (0, 0, most, most, most, most))
    windows = padded.unfold(1, side, 1).unfold(2, side, 1).movedim(3, -1)
    top, left = torch.randint(2 * most + 1, (2, count), generator=generator)
    return windows[torch.arange(count), top, left]
