"""Fit a classifier, keep its best epoch on validation, and predict the test rows."""

import copy
import math
import platform
import time
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import timm
import torch
from torch import Tensor
from torch.nn import functional

import medlib
from medlib.errors import RunError
from medlib.models.classifier import build
from medlib.models.saved import save_model
from medlib.spec import NUMERICS_VERSION, SMALLEST_BATCH, Job
from medlib.store import Record
from medlib.train.batches import Images, prepare, shift
from medlib.train.processor import fast_products

# Larger batches predict no faster and only take memory.
PREDICTION_PIXELS = 256 * 32 * 32


class Learner:
    """A model with its optimiser and its source of randomness."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.recipe = recipe = job.recipe
        self.class_count = len(job.classes)
        side = recipe.preprocessing.input_size
        self.model = build(job.model, self.class_count, side, job.seed, device)
        self.trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.trainable, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        )
        self.generator = torch.Generator().manual_seed(job.seed)

    def train_epoch(self, images: Images, epoch: int, advance: Callable[[int], None]) -> float:
        """One shuffled pass. Returns the mean loss."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate * self.recipe.schedule.rate_factor(epoch)
        self.model.train()
        losses = []
        order = torch.randperm(len(images), generator=self.generator)
        for rows in order.split(self.recipe.batch_size):
            if len(rows) >= SMALLEST_BATCH:
                losses.append(self.step(images, rows))
            advance(len(rows))
        return torch.stack(losses).mean().item()

    def step(self, images: Images, rows: Tensor) -> Tensor:
        pixels = images[rows]
        if self.recipe.shift_fraction:
            pixels = shift(pixels, self.recipe.shift_fraction, self.generator)
        logits = self.model(prepare(pixels, self.recipe.preprocessing))
        loss = functional.cross_entropy(logits, images.targets[rows])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def predict(self, images: Images) -> np.ndarray:
        """Logits (images, classes)."""
        if not len(images):
            return np.empty((0, self.class_count), np.float32)
        self.model.eval()
        preprocessing = self.recipe.preprocessing
        batches = torch.arange(len(images)).split(
            max(4, PREDICTION_PIXELS // preprocessing.input_size**2)
        )
        logits = torch.cat([self.model(prepare(images[rows], preprocessing)) for rows in batches])
        if not logits.isfinite().all():
            raise RunError("diverged: its outputs are not finite. Try a lower learning rate.")
        return logits.cpu().numpy()


@fast_products()
def train(
    job: Job, device: torch.device, advance: Callable[[int], None] = lambda images: None
) -> tuple[np.ndarray, Record]:
    """Returns the test logits and the record. `advance` is told of each batch's size.

    With no validation image there is nothing to choose by, and the last epoch is kept.
    """
    start = time.perf_counter()
    learner = Learner(job, device)
    training, validation = Images(job.train, device), Images(job.validation, device)
    history: list[dict[str, float | None]] = []
    best_score, kept_epoch, kept_state = -math.inf, job.recipe.epochs, None
    for epoch in range(job.recipe.epochs):
        loss = learner.train_epoch(training, epoch, advance)
        if not math.isfinite(loss):
            raise RunError(
                f"diverged: loss {loss} in epoch {epoch + 1}. Try a lower learning rate."
            )
        score = None
        if len(validation):
            score = balanced_accuracy(learner.predict(validation), job.validation.targets)
            if score > best_score:
                best_score, kept_epoch = score, epoch + 1
                kept_state = copy.deepcopy(learner.model.state_dict())
        history.append({"loss": loss, "validation_score": score})

    if kept_state is not None:
        learner.model.load_state_dict(kept_state)
    logits = learner.predict(Images(job.test, device))
    if job.model_folder:
        save_model(learner.model, job, job.model_folder)
    seconds = time.perf_counter() - start
    return logits, Record(
        history, kept_epoch, seconds, learner.model.trainable_params, _provenance(device)
    )


def balanced_accuracy(logits: np.ndarray, targets: np.ndarray) -> float:
    """Mean recall over the classes present. A GPU node may have no scikit-learn."""
    counts = np.bincount(targets)
    hits = np.bincount(targets, weights=logits.argmax(axis=1) == targets)
    return float((hits[counts > 0] / counts[counts > 0]).mean())


def _provenance(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "medlib": medlib.__version__,
        "numerics": str(NUMERICS_VERSION),
        "torch": str(torch.__version__),
        "timm": timm.__version__,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
