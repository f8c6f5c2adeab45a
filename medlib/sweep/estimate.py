"""How long some runs will take on this machine."""

import heapq
import json
import platform
from collections import ChainMap, Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from medlib.digests import digest_of, settings
from medlib.errors import InputError, RunError, plural
from medlib.files import keep_if_sound, sealing
from medlib.models.methods import BUILT
from medlib.models.price import Price
from medlib.spec import NUMERICS_VERSION, Run
from medlib.store import Store
from medlib.workers import Worker

# For a worker to import torch and load its first backbone.
START_SECONDS = 4
# Timing a model costs as much as training it on a tenth of this many images.
FEWEST_TIMED_PASSES = 1500

type Paces = dict[tuple, dict[str, float]]


@dataclass(frozen=True)
class Cost:
    trainings: int
    stored: int
    image_passes: int
    seconds: float
    devices: list[str]
    slurm_jobs: int = 0
    # Where the choice of device was left to medlib, and it chose the CPU.
    why_no_gpu: str = ""

    @property
    def workers(self) -> str:
        return plural(len(self.devices), "CPU worker" if "cpu" in self.devices else "GPU worker")

    def __str__(self) -> str:
        plan = (
            f"{plural(self.trainings, 'distinct training')}: {self.stored:,} already stored, "
            f"{self.trainings - self.stored:,} to train."
        )
        if self.trainings == self.stored:
            return plan
        time = f"{plan}\nEstimated time: about {describe_duration(self.seconds)} on {self.workers}"
        work = f"for {self.image_passes:,} passes over a training image."
        if not self.slurm_jobs:
            return f"{time}, {work}" + (self.why_no_gpu and f"\nNo GPU is used: {self.why_no_gpu}.")
        jobs = plural(self.slurm_jobs, "job")
        return f"{time} of this machine, {work} Slurm will share that work among {jobs}."

    __repr__ = __str__


def estimate_seconds(rounds: Sequence[Sequence[Run]], store: Store, devices: list[str]) -> float:
    """Each round starts when the one before it has ended."""
    paces = _paces([run for runs in rounds for run in runs], store, devices)
    seconds = sum(_round_seconds(runs, paces, len(devices)) for runs in rounds)
    caching = _caching_seconds([run for runs in rounds for run in runs], paces)
    return seconds and START_SECONDS + seconds + caching / len(devices)


def _caching_seconds(runs: Sequence[Run], paces: Paces) -> float:
    """Each copy of an image is computed once, whichever runs read it."""
    numbers: dict[tuple, dict[tuple, np.ndarray]] = defaultdict(dict)
    each = {}
    for run in (run for run in runs if run.recipe.cached_copies):
        rows, recipe = run.selection, run.recipe
        cache = run.model.backbones, BUILT[run.model.method].cached, recipe.preprocessing
        each[cache] = paces[run.model, recipe.preprocessing]["cached_image"]
        for split, copies in (
            (rows.train, recipe.cached_copies),
            (rows.validation, 1),
            (rows.test, 1),
        ):
            if (split.digest, copies) not in numbers[cache]:
                numbers[cache][split.digest, copies] = split.examples().copy_numbers(copies or 1)
    return sum(
        each[cache] * len(np.unique(np.concatenate([*sets.values()], axis=None)))
        for cache, sets in numbers.items()
    )


def _round_seconds(runs: Sequence[Run], paces: Paces, workers: int) -> float:
    costs = []
    for run in runs:
        pace, recipe = paces[run.model, run.recipe.preprocessing], run.recipe
        epoch = pace["step"] * recipe.steps(run.epoch_images)
        epoch += pace["training_image"] * run.epoch_images
        scoring = pace["predicted_image"] * run.predicted_images
        costs.append(pace["run"] + epoch * recipe.epochs + scoring)
    # As the sweep hands them out: longest first, each to the first worker that is free.
    busy = [0.0] * workers
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(busy, busy[0] + cost)
    return max(busy)


def describe_duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _paces(runs: Sequence[Run], store: Store, devices: list[str]) -> Paces:
    """By model and preprocessing. One with little to do borrows another's, by its arithmetic."""
    kinds = {(run.model, run.recipe.preprocessing): run for run in runs}
    passes: Counter[tuple] = Counter()
    for run in runs:
        passes[run.model, run.recipe.preprocessing] += run.image_passes

    def family(kind: tuple) -> tuple:
        return frozenset(kind[0].backbones), kind[1]

    uncached = [
        k for k, run in kinds.items() if run.model.backbones and not run.recipe.cached_copies
    ]
    uncached.sort(key=lambda kind: (passes[kind], -_price(kinds[kind]).trained))
    lenders = {family(kind): kind for kind in uncached}
    lender = {k: lenders.get(family(k), k) if passes[k] < FEWEST_TIMED_PASSES else k for k in kinds}
    paces = _timed([(kind, kinds[kind]) for kind in dict.fromkeys(lender.values())], store, devices)
    return {
        kind: paces.get(kind) or _scaled(paces[lender[kind]], kinds[lender[kind]], run)
        for kind, run in kinds.items()
    }


def _price(run: Run) -> Price:
    return Price.of(run.model, run.recipe.preprocessing.input_size)


def _scaled(pace: dict[str, float], timed: Run, run: Run) -> dict[str, float]:
    own, other = _price(run), _price(timed)
    predicted = pace["predicted_image"] * own.predicted / other.predicted
    scaled = dict.fromkeys(pace, 0.0) | {"run": pace["run"]}
    if run.recipe.cached_copies:
        return scaled | {"cached_image": predicted}
    training = {k: pace[k] * own.trained / other.trained for k in ("step", "training_image")}
    return scaled | training | {"predicted_image": predicted}


def _timed(kinds: list[tuple[tuple, Run]], store: Store, devices: list[str]) -> Paces:
    """Each CPU worker times its share. A GPU times one at once, as several runs that share it."""
    on_cpu = devices[0] == "cpu"
    count, together = (len(devices), 1) if on_cpu else (1, devices.count(devices[0]))

    def time_share(start: int) -> dict:
        with Worker(devices[0]) as worker:
            return {kind: _pace(run, store, worker, together) for kind, run in kinds[start::count]}

    with ThreadPoolExecutor(count) as threads:
        others = threads.map(time_share, range(1, count))
        return dict(ChainMap(time_share(0), *others))


def _pace(run: Run, store: Store, worker: Worker, together: int) -> dict[str, float]:
    """Timed once for each machine, model, image size and batch size."""
    recipe = run.recipe
    kind = settings(run.model), settings(recipe.preprocessing), recipe.precision, recipe.batch_size
    key = digest_of(NUMERICS_VERSION, platform.node(), worker.device, together, kind)
    path = store.folder("paces") / f"{key}.json"
    with store.lock(key):
        if not keep_if_sound(path):
            try:
                pace = worker.ask("pace", run.job(), together)
            except RunError as error:
                names = [f"backbone: {one.name}" for one in run.model.backbones] or ["network"]
                where = f"{run.recipe.preprocessing.input_size} px on {worker.device}"
                raise InputError(
                    f"{names[0]} does not run at {where} ({error}){error.trace}"
                ) from None
            with sealing(path) as partial:
                partial.write_text(json.dumps(pace))
    return json.loads(path.read_text())
