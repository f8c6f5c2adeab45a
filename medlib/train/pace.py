"""Time a few real steps, so that a plan can be costed on the machine that will run it."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from medlib.spec import SMALLEST_BATCH, Job
from medlib.train.batches import Images
from medlib.train.loop import Learner
from medlib.train.processor import fast_products

# Enough to reach full speed, and few enough that large images are timed in seconds.
TIMED_PIXELS = 128 * 32 * 32


@fast_products()
def measure_pace(job: Job, device: torch.device) -> dict[str, float]:
    """Seconds for each run, step, training image and predicted image."""
    large = max(8, TIMED_PIXELS // job.recipe.preprocessing.input_size**2)
    small = max(SMALLEST_BATCH, large // 8)
    rows = np.arange(large) % len(job.train)
    examples = replace(
        job.train, positions=job.train.positions[rows], targets=job.train.targets[rows]
    )
    images = Images(examples, device)
    learner = Learner(job, device)
    small_step, large_step = (
        _seconds(lambda count=count: learner.step(images, torch.arange(count)).item())  # type: ignore[misc]
        for count in (small, large)
    )
    per_image = max(large_step - small_step, 0) / (large - small)
    learner = Learner(job, device)  # the steps may have diverged, and then it would not predict
    return {
        "run": _seconds(lambda: Learner(job, device)),
        "step": max(large_step - large * per_image, 0),
        "training_image": per_image,
        "predicted_image": _seconds(lambda: learner.predict(images)) / large,
    }


def _seconds(action: Callable[[], object]) -> float:
    action()
    start = time.perf_counter()
    for _ in range(3):
        action()
    return (time.perf_counter() - start) / 3
