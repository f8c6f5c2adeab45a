"""Time each ViT method beside plain timm or PEFT code: `python -m benchmarks.methods data=DIR`.

First a training step of each, on one core, turn about with the plain code. Then whole searches of
the cached methods, where medlib is charged for start-up and for filling an empty cache. The plain
search is one timed training on each core at once, times the rounds that six would take.
"""

import math
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.nn import functional

from medlib.models.methods import METHODS
from medlib.spec import Job
from medlib.studies import MedVTABTables
from medlib.train.batches import Images
from medlib.train.learner import Learner
from medlib.train.processor import fast_products
from tests.plain_methods import plain_logits

CPU = torch.device("cpu")
SETTINGS = {
    "preset": "laptop",
    "backbone": "dinov2-small",
    "epochs": 10,
    "max_train_images": 256,
    "max_validation_images": 64,
    "max_test_images": 128,
    "device": "cpu",
}


class Plain:
    """The same model, batches and augmentation, with timm's forward pass and stock AdamW."""

    def __init__(self, job: Job) -> None:
        self.method, self.model = job.model.method, Learner(job, CPU).model
        self.optimizer = torch.optim.AdamW(p for p in self.model.parameters() if p.requires_grad)
        self.generator = torch.Generator()

    def step(self, images: Images, rows: torch.Tensor) -> None:
        logits = plain_logits(self.method, self.model.train(), images.batch(rows, self.generator))
        self.optimizer.zero_grad()
        functional.cross_entropy(logits, images.targets[rows]).backward()
        self.optimizer.step()

    @torch.no_grad()
    def predict(self, images: Images) -> torch.Tensor:
        batches = map(images.batch, torch.arange(len(images)).split(32))
        return torch.cat([plain_logits(self.method, self.model.eval(), x) for x in batches])


def step_rates(job: Job) -> list[float]:
    """Images a second: the plain code's, then medlib's."""
    images, rows = Images(job.train, job.recipe, CPU), torch.arange(job.recipe.batch_size)
    steps = Plain(job).step, fast_products()(Learner(job, CPU).step)
    seconds: list[list[float]] = [[], []]
    for _ in range(3):
        for step, times in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step(images, rows)
            times.append(time.perf_counter() - start)
    return [len(rows) / statistics.mean(times[1:]) for times in seconds]


def plain_training_seconds(job: Job) -> float:
    torch.set_num_threads(1)
    plain, start = Plain(job), time.perf_counter()
    train, validation, test = (
        Images(e, job.recipe, CPU) for e in (job.train, job.validation, job.test)
    )
    for _ in range(job.recipe.epochs):
        for rows in torch.randperm(len(train)).split(job.recipe.batch_size):
            plain.step(train, rows)
        plain.predict(validation)
    plain.predict(test)
    return time.perf_counter() - start


def main(settings: dict, store: Path) -> None:
    def study(method: str, **options: int) -> MedVTABTables:
        return MedVTABTables(
            **{"medical_backbone": settings["backbone"]} | settings,
            methods=[method],
            method_options={method: options},
            store=store,
            out=store / "out",
        )

    def first_job(planned: MedVTABTables) -> Job:
        return next(iter(planned.runs.values())).job()

    torch.set_num_threads(1)
    print(f"{study('linear').title}\n{'images/s, one core':22}plain  medlib    lead")
    lines = [(name, {}) for name, method in METHODS.items() if not method.cached]
    for method, options in [*lines, ("vpt-deep", {"length": 50}), ("vpt-deep", {"length": 190})]:
        plain, ours = step_rates(first_job(study(method, **options)))
        name = " ".join([method, *map(str, options.values())])
        print(f"{name:20}{plain:7.1f}{ours:8.1f}{ours / plain:7.2f}x", flush=True)

    print(f"\n{'seconds, whole search':22}plain  medlib    lead")
    for method in (name for name in METHODS if METHODS[name].cached):
        for folder in "runs", "features":
            shutil.rmtree(store / folder, ignore_errors=True)
        start = time.perf_counter()
        (search := study(method)).run()
        ours, cores = time.perf_counter() - start, len(search.devices)
        with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
            each = statistics.mean(pool.map(plain_training_seconds, [first_job(search)] * cores))
        plain = each * math.ceil(len(search.runs) / cores)
        print(f"{method:20}{plain:7.1f}{ours:8.1f}{plain / ours:7.2f}x", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(SETTINGS | dict(argument.split("=", 1) for argument in sys.argv[1:]), Path(scratch))
