"""The baseline: a recipe as one would write it, on stock timm or PEFT and stock AdamW."""

import copy
import math
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import timm
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.plain_methods import plain_logits
from medlib import metrics
from medlib.examples import Examples
from medlib.models.networks import build
from medlib.spec import Job
from medlib.squares import Squares
from medlib.train.batches import augment, shift


class Trained(NamedTuple):
    """`seconds` count from when the tensors and weights were in memory."""

    predicted: np.ndarray
    seconds: float
    validation_score: float


def load(examples: Examples, size: int, by_maximum: bool = True) -> tuple[torch.Tensor, ...]:
    pixels = Squares(examples.pixels)[examples.positions]
    images = torch.tensor(pixels).permute(0, 3, 1, 2).float()
    images /= images.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1) if by_maximum else 255
    images = functional.interpolate(images, size, mode="bilinear")
    return images.expand(-1, 3, -1, -1).contiguous(), torch.tensor(examples.targets)


def network(job: Job, device: torch.device) -> tuple[torch.nn.Module, Callable]:
    """A method borrows medlib's weights, and none of its forward code."""
    if job.model.method != "stock":
        size = job.recipe.preprocessing.input_size
        model = build(job.model, len(job.classes), size, job.seed, device)
        return model, partial(plain_logits, job.model.method, model)
    model = timm.create_model(f"local-dir:{job.model.backbones[0].folder}", pretrained=True)
    torch.manual_seed(job.seed)
    model.reset_classifier(len(job.classes))
    return model.to(device), model


def train(
    job: Job, device: str = "cpu", bfloat16: bool = False, data_loader: bool = False
) -> Trained:
    recipe, inputs = job.recipe, job.recipe.preprocessing
    (images, targets), validation, test = (
        [part.to(device) for part in load(split, inputs.input_size, inputs.scale_by_maximum)]
        for split in (job.train, job.validation, job.test)
    )
    model, forward = network(job, torch.device(device))
    forward = torch.autocast(images.device.type, torch.bfloat16, bfloat16)(forward)

    @torch.no_grad()
    def predict(images: torch.Tensor) -> np.ndarray:
        model.eval()
        logits = [forward(batch) for batch in images.split(recipe.batch_size)]
        return torch.cat(logits).float().cpu().numpy()

    start = time.perf_counter()
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, weight_decay=recipe.weight_decay)
    generator = torch.Generator().manual_seed(job.seed)
    best_score, best_state, steps = -1.0, {}, math.ceil(len(images) / recipe.batch_size)
    for epoch in range(recipe.epochs):
        model.train()
        order = torch.randperm(len(images), generator=generator).tensor_split(steps)
        batches = ((images[rows], targets[rows]) for rows in order)
        if data_loader:
            batches = DataLoader(TensorDataset(images, targets), batch_sampler=order)
        for step, (batch, answers) in enumerate(batches):
            factor = recipe.schedule.rate_factor(epoch + (step + 0.5) / len(order), recipe.epochs)
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * factor
            if recipe.shift_fraction:
                moved = shift(batch.movedim(1, 3), recipe.shift_fraction, torch.rand(len(batch), 2))
                batch = moved.movedim(3, 1).contiguous()
            if recipe.augmentation:
                batch = augment(batch, recipe.augmentation, torch.rand(len(batch), 3))
            optimizer.zero_grad()
            functional.cross_entropy(forward(batch).float(), answers).backward()
            optimizer.step()
        score = metrics.score(
            recipe.validation_metric, predict(validation[0]), job.validation.targets
        )
        if score > best_score:
            best_score, best_state = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return Trained(predict(test[0]).argmax(axis=1), time.perf_counter() - start, best_score)


def on_each_core(jobs: Sequence[Job], cores: int, **options: bool) -> list[Trained]:
    """One single-threaded process a core, which is faster than one process on all of them."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, spawn, torch.set_num_threads, (1,)) as pool:
        return list(pool.map(partial(train, **options), jobs))
