"""Time a few real steps, so that a plan can be costed on the machine that will run it."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from medlib.spec import SMALLEST_BATCH, Job
from medlib.train.batches import Images
from medlib.train.learner import Learner
from medlib.train.processor import fast_products

# Enough to reach full speed, and few enough that large images are timed in seconds.
TIMED_PIXELS = 128 * 32 * 32


@fast_products()
def measure_pace(job: Job, device: torch.device) -> dict[str, float]:
    """Seconds for each run, step, training image, predicted image and image put in the cache."""
    large = max(8, TIMED_PIXELS // job.recipe.preprocessing.input_size**2)
    small = max(SMALLEST_BATCH, large // 8)
    examples = job.train.take(np.arange(large) % len(job.train))
    learner = Learner(replace(job, store=None), device)
    images = learner.inputs(examples)
    pace = {"run": _seconds(lambda: Learner(job, device)), "cached_image": 0.0}
    if job.recipe.cached_views:
        pace["cached_image"] = (
            _seconds(lambda: images.batch(torch.arange(large)).sum().item()) / large
        )
        images = _Held(images)
    pace["predicted_image"] = _seconds(lambda: learner.predict(images)) / large
    small_step, large_step = (
        _seconds(lambda count=count: learner.step(images, torch.arange(count)).item())  # type: ignore[misc]
        for count in (small, large)
    )
    per_image = max(large_step - small_step, 0) / (large - small)
    return pace | {"step": max(large_step - large * per_image, 0), "training_image": per_image}


class _Held(Images):
    """Inputs that cost nothing to fetch, as from a full cache."""

    def __init__(self, source: Images) -> None:
        super().__init__(source.examples, source.recipe, source.targets.device)
        self.inputs = source.batch(torch.arange(len(source)))

    def batch(self, rows: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
        return self.inputs[rows]


def _seconds(action: Callable[[], object]) -> float:
    """The first call pays for warming up, and is counted only if it is too slow to repeat."""
    times: list[float] = []
    while len(times) < 4 and sum(times) < 1:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.mean(times[1:] or times))
