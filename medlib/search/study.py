"""A study of one task that may race its models, in place of training each of them in full."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from medlib.data.manifest import Manifest
from medlib.errors import InputError, listing, plural
from medlib.experiment.parameters import Name, Number, Values
from medlib.models.methods import METHODS
from medlib.recipe import Preprocessing
from medlib.search import results
from medlib.search.budget import SCALES
from medlib.search.field import OpenField
from medlib.search.heats import table_race
from medlib.search.race import Race
from medlib.spec import Run
from medlib.store import Record
from medlib.sweep.devices import has_gpu
from medlib.sweep.estimate import estimate_seconds
from medlib.sweep.local import Tally, missing_runs
from medlib.sweep.progress import Progress
from medlib.tasks.plan import Entry, Task
from medlib.tasks.results import TaskResults, outcomes_of, tabulate
from medlib.tasks.study import TASK_PRESETS, TaskStudy

ALL = "all"
# The most times that a finalist passes over its images, whatever the budget.
MOST_EPOCHS = 12


class SearchStudy(TaskStudy):
    """With no `methods` and no `network` it searches, and only then has it a `budget`."""

    presets = TASK_PRESETS.changed(every={"methods": list(METHODS)})
    takes_several_tasks = False

    race: bool = False
    budget: Annotated[Number, Field(gt=0, le=1e9)] | None = None
    frozen_backbone: Name = "dinov2-small"
    _is_whole_table: bool = False

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._is_whole_table = given.get("methods") in (ALL, [ALL])

    @classmethod
    def complete(cls, given: Values) -> Values:
        named = given.get("methods")
        is_table = named in (ALL, [ALL])
        if is_search := not (named is not None or given.get("network") or _is_off(given, "race")):
            given = {"preset": "laptop"} | given
        elif "budget" in given:
            raise InputError("budget is for the search. With methods, set epochs or a preset.")
        values = cls.defaults(given)
        # Below the paper's scale, a second ViT is downloaded only when it is asked for.
        if not given.get("medical_backbone") and (is_search or given.get("preset") != "paper"):
            values["methods"] = [m for m in values["methods"] if METHODS[m].second != "medical"]
        if is_table:
            return values | given | {"methods": values["methods"]}
        values |= {"max_validation_images": None, "max_test_images": None}
        if is_search:
            scales = SCALES["gpu" if _trains_on_gpu(given) else "cpu"]
            values |= scales.get(str(given["preset"]), scales["quick"])
            values |= {"race": True, "seeds": values["seeds"][:1], "epochs": MOST_EPOCHS}
            values["max_train_images"] = None
            values["frozen_backbone"] = given.get("backbone", values["frozen_backbone"])
        return values | given

    @property
    def preprocessing(self) -> Preprocessing:
        """A search spends none of its few pixels on padding."""
        usual = super().preprocessing
        return replace(usual, fit="stretch") if self.budget else usual

    def usual_metric(self, manifest: Manifest) -> str:
        if self._is_whole_table or manifest.multi_label:
            return super().usual_metric(manifest)
        return "balanced_accuracy"

    @cached_property
    def races(self) -> dict[Task, Race]:
        return {
            task: OpenField(self, task, self.budget).race()
            if self.budget
            else table_race(self, task)
            for task in self.trained_tasks
        }

    def rounds(self) -> list[list[Run]]:
        """All the races run side by side."""
        stages = zip(*(race.rounds() for race in self.races.values()), strict=True)
        return [list(chain(*stage)) for stage in stages]

    @property
    def entries(self) -> list[Entry]:
        if not self.race:
            return super().entries
        return [one.entry for race in self.races.values() for one in race.candidates]

    @property
    def runs(self) -> dict[str, Run]:
        """Of a race, as far as the store has decided it, and from there on with its favourites."""
        if not self.race:
            return super().runs
        return {run.key: run for runs in self.rounds() for run in runs}

    @property
    def title(self) -> str:
        if not self.budget:
            return super().title
        return f"{self.tasks[0].name}, {self.preset} preset: a search at {self.image_size} px"

    def plan_notes(self) -> list[str]:
        if not self.race:
            return super().plan_notes()
        [task] = self.tasks
        course = self.races[task]
        names = listing([one.name for one in course.candidates], 60, "; ")
        rows = course.candidates[0].entry.first.selection
        budget = f", within a budget of {self.budget:,g} TFLOP" if self.budget else ""
        return [
            f"{plural(len(course.candidates), 'candidate')}{budget}: {names}.",
            *course.notes,
            f"They draw on {course.pool:,} training images, and are scored by {task.metric} on "
            f"{len(rows.validation):,} validation and {len(rows.test):,} test images.",
        ]

    def estimate(self, missing: list[Run]) -> float:
        """Round by round."""
        if not self.race:
            return super().estimate(missing)
        left, rounds = {run.key for run in missing}, []
        for runs in self.rounds():
            rounds.append([self._stand_in(run) for run in runs if run.key in left])
            left -= {run.key for run in runs}
        return estimate_seconds(rounds, self.store, self.devices)

    def sweep(self) -> Tally:
        if not self.race:
            return super().sweep()
        tally = Tally()
        planned = missing_runs(self.runs.values(), self.store)
        # Slurm shows each round's progress itself.
        with Progress(planned) if planned and not self.slurm else nullcontext() as progress:
            for stage in range(len(self.rounds())):
                now, *later = self.rounds()[stage:]
                if progress:
                    progress.expect(missing_runs(chain(now, *later), self.store))
                tally |= self.train_missing(now, progress)
        return tally

    def score(self, records: dict[str, Record], runs: pd.DataFrame) -> TaskResults:
        return self.score_on(self.tasks[0], records, runs)

    def score_on(self, task: Task, records: dict[str, Record], runs: pd.DataFrame) -> TaskResults:
        if self.race:
            return results.summarise(self.title, self.races[task], records, runs)
        entries = (entry for entry in self.entries if entry.task is task)
        return tabulate(self.title, {e: outcomes_of(e, self.store, records) for e in entries}, runs)

    def _stand_in(self, run: Run) -> Run:
        """A search times only its favourites, since timing a method costs as much as its heat."""
        kind = run.model.backbones[0], bool(run.recipe.cached_copies)
        firsts = (entry.first for entry in self.entries)
        like = next(
            r for r in firsts if (r.model.backbones[0], bool(r.recipe.cached_copies)) == kind
        )
        return replace(run, model=like.model) if self.budget else run


def _is_off(given: Values, name: str) -> bool:
    return str(given.get(name)).lower() == "false"


def _trains_on_gpu(given: dict[str, Any]) -> bool:
    """A cluster's nodes cannot be seen from here, so its options have to say."""
    device = str(given.get("device", "auto"))
    if given.get("slurm") and not _is_off(given, "slurm") and device == "auto":
        return "gpu" in str(given["slurm"])
    return device.startswith("cuda") or (device == "auto" and has_gpu())
