"""From cached uint8 pixels to a network's input."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medlib.spec import Augmentation, Examples, Job, Preprocessing, Recipe

# Larger batches predict no faster and only take memory.
PREDICTION_PIXELS = 256 * 32 * 32
DRAWS_PER_IMAGE = 3


class Images:
    """One split's images, read from the cache a batch at a time, so they need not fit in memory."""

    def __init__(self, examples: Examples, recipe: Recipe, device: torch.device) -> None:
        self.pixels = np.load(examples.pixels, mmap_mode="r")
        self.examples, self.recipe = examples, recipe
        self.targets = torch.tensor(examples.targets, dtype=torch.long, device=device)

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Given a generator, the batch is for training, and is augmented as the recipe says."""
        pixels = torch.from_numpy(self.pixels[self.examples.positions[rows.numpy()]])
        pixels, recipe = pixels.to(self.targets.device), self.recipe
        if generator and recipe.shift_fraction:
            pixels = shift(pixels, recipe.shift_fraction, generator)
        images = prepare(pixels, recipe.preprocessing)
        if generator and recipe.augmentation:
            draws = torch.rand(len(rows), DRAWS_PER_IMAGE, generator=generator)
            images = augment(images, recipe.augmentation, draws)
        return images


def preview(job: Job) -> np.ndarray:
    """The training images as scored, then twice augmented: (3, images, side, side, channels)."""
    images, generator = Images(job.train, job.recipe, torch.device("cpu")), torch.Generator()
    rows = torch.arange(len(images))
    views = [images.batch(rows, source) for source in (None, generator, generator)]
    return torch.stack(views).movedim(2, -1).numpy()


def prediction_batch(preprocessing: Preprocessing) -> int:
    return max(8, PREDICTION_PIXELS // preprocessing.input_size**2)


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


def augment(images: Tensor, augmentation: Augmentation, draws: Tensor) -> Tensor:
    """Turn, zoom and mirror each image by its own `draws` in [0, 1), filling with black.

    torchvision would transform the whole batch alike.
    """
    turn, zoom, mirror = (2 * draws.to(images) - 1).T
    angle, scale = (turn * augmentation.degrees).deg2rad(), 1 + zoom * augmentation.zoom
    cos, sin, zero = angle.cos() / scale, angle.sin() / scale, torch.zeros_like(angle)
    across = torch.where((mirror > 0) & augmentation.flip, -1, 1)
    matrices = torch.stack([across * cos, -sin, zero, across * sin, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)
