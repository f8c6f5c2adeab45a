"""What a run minimises: which images an epoch draws, and what each one's error counts for."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from medlib.errors import RunError
from medlib.examples import Examples
from medlib.own_code import OwnCode
from medlib.recipe import Correction
from medlib.spec import Job

SMALLEST_PRIOR = 1e-12


class Objective(nn.Module):
    """A batch's loss is the sum of `losses` times `shares`, so it can be taken in pieces."""

    targets: Tensor
    cells: Tensor
    offsets: Tensor
    class_weights: Tensor
    cell_log_weights: Tensor

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.recipe, train, class_count = job.recipe, job.train, len(job.classes)
        self.multi_label = train.targets.ndim == 2
        self.domain_offsets = np.zeros((_domain_count(job), class_count), np.float32)
        if self.recipe.correction:
            self.domain_offsets[:] = log_priors(job, self.recipe.correction)
        offsets, self.order = self.offsets_of(train), None
        if self.recipe.evened:
            shares = np.bincount(train.targets, minlength=class_count) ** 0.5
            # Menon et al.'s logit adjustment takes out what imbalance the draws have left.
            offsets += np.log(shares.clip(min=1) / shares.sum())
            count = self.recipe.epochs * (self.recipe.epoch_images or len(train))
            order = drawn_in_shares(train.targets, shares / shares.sum(), count, job.seed)
            self.order = torch.tensor(order).chunk(self.recipe.epochs)
        cells = np.zeros(len(train), np.int64)
        if self.recipe.reads_domains:
            cells = np.unique(train.domains * class_count + train.targets, return_inverse=True)[1]
        self.draw_weights = torch.tensor(1 / np.bincount(cells)[cells])
        weights = np.ones(class_count)
        if self.recipe.class_weights:
            weights = balancing_weights(train.targets, class_count)
        fixed = {
            "targets": torch.tensor(train.targets, dtype=torch.long),
            "cells": torch.tensor(cells),
            "offsets": torch.tensor(offsets),
            "class_weights": torch.tensor(weights, dtype=torch.float32),
        }
        for name, values in fixed.items():
            self.register_buffer(name, values, persistent=False)
        self.register_buffer("cell_log_weights", torch.zeros(int(cells.max()) + 1))

    def offsets_of(self, examples: Examples) -> np.ndarray:
        """What the correction adds to these images' logits."""
        return self.domain_offsets[examples.domains]

    def draw_epoch(self, epoch: int, generator: torch.Generator) -> Tensor:
        """Training rows, in the order of one epoch."""
        if self.order:
            return self.order[epoch]
        images = len(self.targets)
        count = self.recipe.epoch_images or images
        if self.recipe.balanced_cells:
            return torch.multinomial(self.draw_weights, count, True, generator=generator)
        rounds = range(math.ceil(count / images))
        return torch.cat([torch.randperm(images, generator=generator) for _ in rounds])[:count]

    def losses(self, logits: Tensor, rows: Tensor) -> Tensor:
        targets = self.targets[rows]
        if self.recipe.loss:
            return self._own_losses(self.recipe.loss, logits, rows)
        if self.multi_label:
            return functional.binary_cross_entropy_with_logits(
                logits,
                targets.clamp(min=0).float(),
                (targets >= 0).float(),
                pos_weight=self.class_weights,
                reduction="none",
            ).mean(dim=1)
        errors = functional.cross_entropy(logits + self.offsets[rows], targets, reduction="none")
        if not (correction := self.recipe.correction):
            return errors
        return errors + correction.anchor * logits.var(dim=1, correction=0)

    def shares(self, rows: Tensor) -> Tensor:
        """Each image's share of its batch's loss."""
        if self.recipe.group_dro:
            weights = (self._members(rows) * self.cell_log_weights.softmax(0)).sum(dim=1)
        elif self.multi_label:
            weights = torch.ones_like(rows)
        else:
            weights = self.class_weights[self.targets[rows]]
        return weights / weights.sum()

    def observe(self, rows: Tensor, losses: Tensor) -> None:
        """Group DRO (Sagawa et al., 2020): a cell's weight grows with its mean loss."""
        if self.recipe.group_dro:
            self.cell_log_weights += self.recipe.group_dro * (losses @ self._members(rows))

    def _own_losses(self, loss: OwnCode, logits: Tensor, rows: Tensor) -> Tensor:
        targets = self.targets[rows].float() if self.multi_label else self.targets[rows]
        losses = loss.function(logits + self.offsets[rows], targets)
        if getattr(losses, "shape", ())[:1] != (len(rows),):
            raise RunError("loss must return a loss for each image, as reduction='none' gives.")
        anchor = self.recipe.correction.anchor if self.recipe.correction else 0
        return losses.view(len(rows), -1).float().mean(1) + anchor * logits.var(dim=1, correction=0)

    def _members(self, rows: Tensor) -> Tensor:
        """(images, cells), where each cell that is in the batch sums to 1."""
        numbers = torch.arange(len(self.cell_log_weights), device=rows.device)
        members = self.cells[rows, None] == numbers
        return members / members.sum(dim=0).clamp(min=1)


def drawn_in_shares(targets: np.ndarray, shares: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` rows. No image comes again before all of its class have come."""
    random = np.random.default_rng(seed)
    classes, rows = random.choice(len(shares), count, p=shares), np.empty(count, np.int64)
    for label in np.unique(classes):
        places, members = np.flatnonzero(classes == label), np.flatnonzero(targets == label)
        rounds = np.tile(members, (math.ceil(len(places) / len(members)), 1))
        rows[places] = random.permuted(rounds, axis=1).ravel()[: len(places)]
    return rows


def log_priors(job: Job, correction: Correction) -> np.ndarray:
    """(domains, classes). A domain with no training image has an even prior."""
    counts = np.zeros((_domain_count(job), len(job.classes)))
    np.add.at(counts, (job.train.domains, job.train.targets), 1)
    counts[~counts.any(axis=1)] = 1
    priors = (1 - correction.smoothing) * counts / counts.sum(axis=1, keepdims=True)
    priors += correction.smoothing / len(job.classes)
    return correction.strength * np.log(priors.clip(min=SMALLEST_PRIOR))


def balancing_weights(targets: np.ndarray, class_count: int) -> np.ndarray:
    """Make every class weigh the same, or with several labels, each label's two sides."""
    if targets.ndim == 2:
        return (targets == 0).sum(axis=0).clip(1) / (targets == 1).sum(axis=0).clip(1)
    return len(targets) / class_count / np.bincount(targets, minlength=class_count).clip(1)


def _domain_count(job: Job) -> int:
    return 1 + np.append(job.train.domains, job.validation.domains).max()
