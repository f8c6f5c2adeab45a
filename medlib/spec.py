"""What a training is: rows, a model, a recipe and a seed, and the key that names it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from medlib.digests import digest_of, settings
from medlib.examples import Examples, Selection
from medlib.own_code import OwnCode
from medlib.recipe import Recipe

# Raise this with any change that alters the scores of unchanged settings.
NUMERICS_VERSION = 2
# Raise this when any input would decode, or any dataset be generated, differently.
DECODER_VERSION = 2

# Progress counts training images, and a predicted image as this share of one.
PREDICTED_EFFORT = 0.3


@dataclass(frozen=True)
class Backbone:
    """Pretrained weights in timm's folder format. Only their content identifies them."""

    digest: str
    name: str = field(compare=False)
    folder: Path = field(compare=False)


@dataclass(frozen=True)
class ModelSpec:
    """Backbones, the method that adapts them, its options as (name, value) and its version."""

    backbones: tuple[Backbone, ...]
    method: str = "stock"
    options: tuple[tuple[str, float | str], ...] = ()
    version: int = 1
    network: OwnCode | None = None


@dataclass(frozen=True)
class Blend:
    """Logits from several models': each one's times its weight, summed, plus each class's bias.

    Their probabilities assume these `frequencies` of the classes.
    """

    weights: tuple[float, ...]
    biases: tuple[float, ...]
    frequencies: tuple[float, ...]

    def of(self, logits: Sequence[np.ndarray]) -> np.ndarray:
        return np.tensordot(self.weights, np.stack(logits), 1) + self.biases


@dataclass(frozen=True)
class Job:
    """A run with its rows written out: all that a worker needs."""

    key: str
    model: ModelSpec
    recipe: Recipe
    seed: int
    classes: tuple[str, ...]
    train: Examples
    validation: Examples
    test: Examples
    store: Path | None = None
    keep_weights: bool = False
    # Without CUDA graphs or compilation.
    plain: bool = False
    unlabelled: Examples | None = None

    @property
    def has_own_code(self) -> bool:
        return bool(self.model.network or self.recipe.loss or self.recipe.augment)

    @property
    def is_plain(self) -> bool:
        """A graph repeats kernels and no Python, and a user's code may depend on either."""
        return self.plain or self.has_own_code


@dataclass(frozen=True, eq=False)
class Run:
    selection: Selection
    model: ModelSpec
    recipe: Recipe
    seed: int
    # Where it stands in its study, for a reader.
    description: str = ""
    # Its arithmetic in all, where a budget has counted that.
    work: float | None = None

    @cached_property
    def key(self) -> str:
        """Hash of everything that decides the predictions, and of nothing else."""
        rows = self.selection
        contents = [rows.classes, rows.train.digest, rows.validation.digest, rows.test.digest]
        if self.recipe.reads_domains:
            domains = np.append(rows.train.examples().domains, rows.validation.examples().domains)
            contents.append(hashlib.sha256(domains.astype("<i4").tobytes()).hexdigest())
        if self.recipe.answers_by_domain:
            contents += [p.examples().placement() for p in (rows.train, rows.validation, rows.test)]
        if rows.unlabelled is not None:
            contents += [rows.unlabelled.digest, rows.unlabelled.examples().placement()]
        return digest_of(
            versions(),
            contents,
            settings(self.model),
            settings(self.recipe),
            self.seed,
        )

    @property
    def epoch_images(self) -> int:
        return self.recipe.epoch_images or len(self.selection.train)

    @property
    def image_passes(self) -> int:
        return self.epoch_images * self.recipe.epochs

    @property
    def predicted_images(self) -> int:
        checks = 1 if self.recipe.keeps_last else self.recipe.epochs
        return checks * len(self.selection.validation) + len(self.selection.test)

    @property
    def image_effort(self) -> float:
        """Roughly what a training image costs, against others of the same study."""
        if self.work:
            return self.work / self._progress
        return 0.1 if self.recipe.cached_copies else max(len(self.model.backbones), 1)

    @property
    def effort(self) -> float:
        return self._progress * self.image_effort

    @property
    def _progress(self) -> float:
        return self.image_passes + PREDICTED_EFFORT * self.predicted_images

    def job(self, store: Path | None = None, **options: Any) -> Job:
        rows = self.selection
        splits = rows.train.examples(), rows.validation.examples(), rows.test.examples()
        if rows.unlabelled is not None:
            options["unlabelled"] = rows.unlabelled.examples()
        return Job(
            self.key, self.model, self.recipe, self.seed, rows.classes, *splits, store, **options
        )


# One run for each learning rate. Validation chooses among them.
Candidates = tuple[Run, ...]


def versions() -> dict[str, int]:
    """Of the code between a file and a prediction. They are in the key of all that it makes."""
    return {"numerics": NUMERICS_VERSION, "decoder": DECODER_VERSION}
