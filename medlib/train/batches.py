"""From cached uint8 pixels to a network's input."""

from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medlib.errors import RunError
from medlib.examples import Examples
from medlib.models.inputs import prediction_batch, prepare
from medlib.recipe import Augmentation, Recipe
from medlib.spec import Job
from medlib.squares import Squares
from medlib.train.processor import has_room

UPLOADED_AT_ONCE = 4096
# What each of a training image's random numbers in [0, 1) decides.
WARP, SHIFT, COPY, DRAWS_PER_IMAGE = slice(0, 3), slice(3, 5), 5, 6


class Images:
    """One split's images: on the device if it has room for them, else read from disk as needed."""

    def __init__(self, examples: Examples, recipe: Recipe, device: torch.device) -> None:
        self.examples, self.recipe, self.device = examples, recipe, device
        self.squares = _opened(examples.pixels, examples.pixels.stat().st_mtime_ns)
        self.pixels = _held(self.squares, device)
        self.positions = torch.tensor(
            examples.positions, device="cpu" if self.pixels is None else device
        )

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def resident(self) -> bool:
        """Whether a batch is made without leaving the device."""
        return self.pixels is not None

    @cached_property
    def domains(self) -> Tensor:
        return torch.tensor(self.examples.domains, dtype=torch.long, device=self.device)

    def whole(self) -> Tensor:
        rows = torch.arange(len(self), device=self.device)
        size = prediction_batch(self.recipe.preprocessing, self.device)
        return torch.cat([self.batch(some) for some in rows.split(size)])

    def batch(self, rows: Tensor, draws: Tensor | None = None) -> Tensor:
        """Given random `draws`, the batch is for training, and is augmented as the recipe says."""
        positions, recipe = self.positions[rows.to(self.positions.device)], self.recipe
        if self.pixels is None:
            pixels = torch.from_numpy(self.squares[positions.numpy()]).to(self.device)
        else:
            pixels = self.pixels.index_select(0, positions)
        if draws is not None and recipe.shift_fraction:
            pixels = shift(pixels, recipe.shift_fraction, draws[:, SHIFT])
        images = prepare(pixels, recipe.preprocessing)
        if draws is not None and recipe.augmentation:
            images = augment(images, recipe.augmentation, draws[:, WARP])
        if draws is not None and recipe.augment:
            images = recipe.augment.function(given := images.expand(-1, 3, -1, -1).contiguous())
            if getattr(images, "shape", None) != given.shape:
                raise RunError(
                    f"augment must return a tensor of its input's shape, {tuple(given.shape)}."
                )
        return images


def draw(count: int, generator: torch.Generator) -> Tensor:
    """Made on the CPU, so that a run is augmented alike on every device."""
    return torch.rand(count, DRAWS_PER_IMAGE, generator=generator)


def preview(device: torch.device, job: Job) -> np.ndarray:
    """The training images as scored, then twice augmented: (3, images, side, side, channels)."""
    images, generator = Images(job.train, job.recipe, device), torch.Generator()
    draws = None, draw(len(images), generator), draw(len(images), generator)
    copies = [
        images.batch(torch.arange(len(images)), drawn).expand(-1, 3, -1, -1) for drawn in draws
    ]
    return torch.stack(copies).movedim(2, -1).numpy()


def shift(pixels: Tensor, fraction: float, draws: Tensor) -> Tensor:
    """Move each image by up to `fraction` of its side along both axes, filling with black."""
    count, side = pixels.shape[:2]
    most = round(fraction * side)
    padded = functional.pad(pixels, (0, 0, most, most, most, most))
    windows = padded.unfold(1, side, 1).unfold(2, side, 1).movedim(3, -1)
    top, left = (draws * (2 * most + 1)).long().T
    return windows[torch.arange(count, device=pixels.device), top, left]


def augment(images: Tensor, augmentation: Augmentation, draws: Tensor) -> Tensor:
    """Turn, zoom and mirror each image by its own `draws` in [0, 1), filling with black.

    torchvision would transform the whole batch alike.
    """
    turn, zoom, mirror = (2 * draws.to(images) - 1).T
    degrees = turn * augmentation.degrees
    if augmentation.quarter_turns:
        # One draw decides both: its whole part the side, and its fraction the tilt.
        quarters = 2 * (turn + 1)
        degrees = 90 * quarters.floor() + (2 * quarters.frac() - 1) * augmentation.degrees
    angle, scale = degrees.deg2rad(), 1 + zoom * augmentation.zoom
    cos, sin, zero = angle.cos() / scale, angle.sin() / scale, torch.zeros_like(angle)
    across = 1 - 2 * (mirror > 0) * augmentation.flip
    matrices = torch.stack([across * cos, -sin, zero, across * sin, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


@lru_cache(maxsize=1)
def _opened(view: Path, written: int) -> Squares:
    return Squares(view)


@lru_cache(maxsize=1)
def _held(squares: Squares, device: torch.device) -> Tensor | None:
    """Uploaded once for all of a worker's runs, if there is room."""
    if not has_room(device, squares.nbytes):
        return None
    pixels = torch.empty(squares.shape, dtype=torch.uint8, device=device)
    for at in range(0, len(squares), UPLOADED_AT_ONCE):
        part = slice(at, at + UPLOADED_AT_ONCE)
        pixels[part] = torch.from_numpy(squares[part])
    return pixels
