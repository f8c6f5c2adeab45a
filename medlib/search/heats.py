"""Short trainings made from full ones, and the race of a table of named methods."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from medlib.data.selection import Listed
from medlib.examples import Rows
from medlib.models.methods import BUILT
from medlib.recipe import SMALLEST_BATCH
from medlib.search.race import Candidate, Race
from medlib.spec import Run
from medlib.tasks.plan import Entry, Task, thinned
from medlib.tasks.study import TaskStudy


class Heat(NamedTuple):
    """Its most `length` against the final's, and its `share` of a search's budget for tuning."""

    length: float
    share: float
    validation_images: int
    survivors: int


TABLE_HEATS = Heat(1 / 16, 0, 240, 6), Heat(1 / 4, 0, 480, 2)
# A shorter heat says nothing.
SHORTEST_HEAT_STEPS = 12
NO_ROWS = np.empty(0, np.int64)


def table_race(study: TaskStudy, task: Task) -> Race:
    """Each named method at each rate. A finalist's training is the one that the table has."""
    candidates = []
    for whole in study.entries_of(task):
        for entry in by_rate(whole):
            run = entry.first
            least = min(SHORTEST_HEAT_STEPS * run.recipe.batch_size, run.image_passes)
            heats = [
                as_heat(lasting(run, max(heat.length * run.image_passes, least), 1), task, heat, at)
                for at, heat in enumerate(TABLE_HEATS)
            ]
            candidates.append(Candidate("", entry, tuple(heats)))
    pool = len(candidates[0].entry.first.selection.train)
    return Race(candidates, tuple(heat.survivors for heat in TABLE_HEATS), study.store, pool)


def by_rate(entry: Entry) -> list[Entry]:
    """An entry for each of its learning rates, the likelier first."""
    rates = [run.recipe.learning_rate for run in next(iter(entry.runs.values()))]
    usual = BUILT[entry.first.model.method].rates[:1]
    entries = [
        replace(entry, runs={seed: (runs[at],) for seed, runs in entry.runs.items()}).named(
            entry.method if len(rates) == 1 else f"{entry.method} at {rate:g}"
        )
        for at, rate in enumerate(rates)
    ]
    return sorted(entries, key=lambda one: one.first.recipe.learning_rate not in usual)


def lasting(run: Run, images: float, epochs: int) -> Run:
    """It draws about so many images in all, in whole batches, and is scored once, at its end."""
    batch = run.recipe.batch_size
    steps = max(int(images / batch), 1)
    epochs = min(epochs, math.ceil(steps / SHORTEST_HEAT_STEPS))
    each = max(steps // epochs * batch, SMALLEST_BATCH)
    return replace(
        run, recipe=replace(run.recipe, epochs=epochs, epoch_images=each, keeps_last=True)
    )


def as_heat(run: Run, task: Task, heat: Heat, stage: int) -> Run:
    """Scored on a share of validation, and on no test image."""
    validation: Rows = run.selection.validation
    if len(validation) > heat.validation_images:
        rows = thinned(task.manifest, "validation", heat.validation_images, run.seed, True)
        validation = Listed(task.manifest, rows)
    selection = replace(run.selection, validation=validation, test=Listed(task.manifest, NO_ROWS))
    return replace(run, selection=selection, description=f"{run.description}, heat {stage + 1}")
