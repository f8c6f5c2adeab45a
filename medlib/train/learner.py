"""A model with its optimiser, its loss and its sources of randomness."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medlib import metrics
from medlib.errors import RunError
from medlib.models.networks import build
from medlib.spec import SMALLEST_BATCH, Examples, Job
from medlib.train.batches import Images, prediction_batch
from medlib.train.features import Features


class Learner:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.recipe, self.device = job, job.recipe, device
        side = self.recipe.preprocessing.input_size
        self.model = build(job.model, len(job.classes), side, job.seed, device)
        self.forward = self.model.from_prefix if self.recipe.cached_views else self.model
        self.trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        undecayed = self.model.undecayed()
        decayed = [weight for weight in self.trainable if not any(weight is u for u in undecayed)]
        groups: list[dict] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0}]
        self.optimizer = torch.optim.AdamW(
            groups,
            self.recipe.learning_rate,
            weight_decay=self.recipe.weight_decay,
            fused=True,
        )
        self.generator = torch.Generator().manual_seed(job.seed)
        self.class_weights = None
        if self.recipe.class_weights:
            weights = balancing_weights(job.train.targets, len(job.classes))
            self.class_weights = torch.tensor(weights, dtype=torch.float32, device=device)
        self.peak_bytes = 0

    def inputs(self, examples: Examples, training: bool = False) -> Images:
        if views := self.recipe.cached_views:
            return Features(examples, self.job, self.model, views if training else 1, self.device)
        return Images(examples, self.recipe, self.device)

    def train_epoch(self, images: Images, epoch: int, advance: Callable[[int], None]) -> float:
        """One shuffled pass. Returns the mean loss."""
        recipe, losses = self.recipe, []
        self.model.train()
        batches = torch.randperm(len(images), generator=self.generator).split(recipe.batch_size)
        for number, rows in enumerate(batches):
            factor = recipe.schedule.rate_factor(
                epoch + (number + 0.5) / len(batches), recipe.epochs
            )
            for group in self.optimizer.param_groups:
                group["lr"] = recipe.learning_rate * factor
            if len(rows) >= SMALLEST_BATCH:
                losses.append(self.step(images, rows))
            advance(len(rows))
        loss = torch.stack(losses).mean().item()
        if not math.isfinite(loss):
            raise RunError(
                f"diverged: loss {loss} in epoch {epoch + 1}. Try a lower learning rate."
            )
        return loss

    def step(self, images: Images, rows: Tensor) -> Tensor:
        inputs, targets = images.batch(rows, self.generator), images.targets[rows]
        logits = self.forward(inputs) if self.peak_bytes else self._forward_measured(inputs)
        if targets.ndim == 2:
            certain = (targets >= 0).float()
            loss = functional.binary_cross_entropy_with_logits(
                logits, targets.clamp(min=0).float(), certain, pos_weight=self.class_weights
            )
        else:
            loss = functional.cross_entropy(logits, targets, self.class_weights)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def predict(self, images: Images) -> np.ndarray:
        """Logits (images, classes). A slice gets its volume's."""
        if not len(images):
            return np.empty((0, len(self.job.classes)), np.float32)
        self.model.eval()
        batches = torch.arange(len(images)).split(prediction_batch(self.recipe.preprocessing))
        logits = torch.cat([self.forward(images.batch(rows)) for rows in batches])
        if not logits.isfinite().all():
            raise RunError("diverged: its outputs are not finite. Try a lower learning rate.")
        values, volumes = logits.cpu().numpy(), images.examples.volumes
        return values if volumes is None else metrics.by_volume(values, volumes)

    def _forward_measured(self, inputs: Tensor) -> Tensor:
        """Count the tensors alive at a step's peak: weights, activations, gradients and moments."""
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logits = self.forward(inputs)
        for weight in self.model.parameters():
            note(weight)
        self.peak_bytes = sum(sizes.values()) + 3 * sum(w.nbytes for w in self.trainable)
        return logits


def balancing_weights(targets: np.ndarray, class_count: int) -> np.ndarray:
    """Make every class weigh the same, or with several labels, each label's two sides."""
    if targets.ndim == 2:
        return (targets == 0).sum(axis=0).clip(1) / (targets == 1).sum(axis=0).clip(1)
    return len(targets) / class_count / np.bincount(targets, minlength=class_count).clip(1)
