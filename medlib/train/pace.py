"""Time a few real steps, so that a plan can be costed on the machine that will run it."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from medlib.models.inputs import prediction_batch
from medlib.recipe import SMALLEST_BATCH
from medlib.spec import Job
from medlib.train.batches import Images
from medlib.train.features import Features
from medlib.train.learner import Learner
from medlib.train.turns import Work, finish, wait_for

# On a CPU: enough to reach full speed, and few enough that large images are timed in seconds.
TIMED_PIXELS, FEWEST_TIMED = 128 * 32 * 32, 8
GPU_STEPS, ENOUGH_SECONDS = 20, 0.5
# A first call chooses and compiles kernels, and may take three times as long as the others. So it
# stands alone only if it is longer than this, and never on a card.
LONE_CALL_SECONDS = {"cpu": 1.5, "cuda": math.inf}


def measure_pace(device: torch.device, job: Job, together: int) -> dict[str, float]:
    """Seconds for each run, step, training image, predicted image and image put in the cache.

    They are as one run sees them while `together` share the device.
    """
    recipe, on_cpu = job.recipe, device.type == "cpu"
    most = TIMED_PIXELS // recipe.preprocessing.input_size**2 if on_cpu else recipe.batch_size
    large = max(FEWEST_TIMED, min(most, recipe.batch_size))
    small, steps = max(SMALLEST_BATCH, large // 8), 1 if on_cpu else GPU_STEPS
    predicted = large if on_cpu else prediction_batch(recipe.preprocessing, device)
    examples = job.train.take(np.arange(large * math.ceil(predicted / large)) % len(job.train))
    job = replace(
        job, train=examples, store=None, recipe=replace(recipe, batch_size=large, epoch_images=None)
    )
    learners = [Learner(job, device) for _ in range(together)]
    inputs = [learner.inputs(examples) for learner in learners]

    def seconds(work: Callable[[Learner, Images], Work]) -> float:
        return _seconds(lambda: finish(map(work, learners, inputs, strict=True), device), device)

    def step_seconds(count: int) -> float:
        def work(learner: Learner, images: Images) -> Work[None]:
            rows, draws, rate = next(learner.batches(0))
            learner.model.train()
            for _ in range(steps):
                learner.step(images, rows[:count], draws[:count], rate)
                yield count
            yield from wait_for(device)

        return seconds(work) / steps

    def cache(learner: Learner, images: Images) -> Work[None]:
        if isinstance(images, Features):
            images.hold()
        yield from wait_for(device)

    pace = {
        "run": together * _seconds(lambda: Learner(job, device), device),
        "cached_image": seconds(cache) / len(examples),
        "predicted_image": seconds(Learner.predict) / len(examples),
    }
    large_step, small_step = step_seconds(large), step_seconds(small)
    per_image = max(large_step - small_step, 0) / (large - small)
    return pace | {"step": max(large_step - large * per_image, 0), "training_image": per_image}


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    """The first call pays for warming up, and is counted only if it is the only one."""
    times: list[float] = []
    while len(times) < 4 and sum(times) < (
        LONE_CALL_SECONDS[device.type] if len(times) < 2 else ENOUGH_SECONDS
    ):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:] or times))
