"""Models compared on tasks with fixed splits."""

import os
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import pandas as pd

from medlib.data import catalogue
from medlib.data.manifest import SPLITS, Manifest
from medlib.data.pixels import PixelCache
from medlib.data.sources import Source, datasets_in, open_dataset
from medlib.data.table import Columns
from medlib.data.tasks import Entry, Task
from medlib.errors import InputError, listing, plural
from medlib.report.task_results import TaskResults, summarise
from medlib.spec import Run, Selection
from medlib.store import Record
from medlib.studies.parameters import DatasetsParameters
from medlib.studies.study import Study

Checked = TypeVar("Checked", bound=DatasetsParameters)


class TaskStudy(Study[Checked, TaskResults]):
    results_type = TaskResults
    takes_several_tasks: ClassVar[bool] = True

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._folder_notes: list[str] = []
        self._was_given_a_collection = False

    @abstractmethod
    def make_entries(self, task: Task) -> list[Entry]: ...

    def own_dataset(self, cache: PixelCache) -> Manifest:
        raise InputError(
            "data is not set. Med-VTAB's datasets cannot be downloaded for you: give a dataset's "
            "folder, a folder with a subfolder for each class, or a table of images."
        )

    def metric(self, manifest: Manifest) -> str:
        return "accuracy"

    @cached_property
    def tasks(self) -> list[Task]:
        chosen = self.parameters
        manifests = [m for path in chosen.data or [None] for m in self._read(path)]  # type: ignore[list-item]
        names = [manifest.name for manifest in manifests]
        if len(names) > 1 and not self.takes_several_tasks:
            raise InputError(f"data: {self.name} takes one dataset.")
        if len(set(names)) < len(names):
            raise InputError(f"data: two of these datasets have one name: {listing(names)}.")
        if self._was_given_a_collection:
            absent = [name for name in catalogue.datasets() if name not in names]
            self._folder_notes += [f"Absent, so not run: {listing(absent, 30)}."] if absent else []
        return [Task(m.name, m, self.metric(m)) for m in manifests]

    def _read(self, path: Path | None) -> list[Manifest]:
        """A dataset, or every usable one in a folder of them."""
        chosen, labels = self.parameters, self.parameters.label_column
        headers = chosen.domain_column, chosen.patient_column
        columns = Columns(
            tuple(labels) if isinstance(labels, list) else labels, *headers, for_grid=False
        )

        def read(place: Path | None) -> Manifest:
            cache = PixelCache(self.store, self.preprocessing)
            return self.settle(open_dataset(Source(place, columns), cache, self.own_dataset))

        known, others = datasets_in(path) if path and self.takes_several_tasks else ([], [])
        if not known:
            return [read(path)]
        manifests, unusable = [], []
        for place in known:
            try:
                manifests.append(read(place))
            except InputError as error:
                if len(known) == 1:
                    raise
                reason = " ".join(str(error).splitlines()[:2]).replace(f"{path}{os.sep}", "")
                unusable.append(f"{place.name} is there but cannot be used. {reason}")
        if not manifests:
            raise InputError("\n".join(unusable))
        # One dataset may lie in a folder of its own, as its archive left it.
        self._was_given_a_collection |= len(known) > 1
        self._folder_notes += unusable
        if others:
            self._folder_notes.append(
                "Not a published dataset that medlib knows, so run only if named in data: "
                f"{listing(others, 30)}."
            )
        return manifests

    @property
    def manifests(self) -> list[Manifest]:
        return [task.manifest for task in self.tasks]

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for task in self.tasks for entry in self.make_entries(task)]

    @cached_property
    def runs(self) -> dict[str, Run]:
        return {run.key: run for e in self.entries for runs in e.runs.values() for run in runs}

    @cached_property
    def descriptions(self) -> dict[str, str]:
        return {
            run.key: f"{entry}, seed {seed}"
            for entry in reversed(self.entries)
            for seed, runs in entry.runs.items()
            for run in runs
        }

    def selections(self, task: Task) -> dict[int, Selection]:
        """By seed."""
        most = {split: getattr(self.parameters, f"max_{split}_images") for split in SPLITS}
        return {seed: task.scaled(most, seed) for seed in self.parameters.seeds}

    @staticmethod
    def require_classes(task: Task, by_seed: dict[int, Selection]) -> None:
        rows = next(iter(by_seed.values()))
        for use, split in ("train", rows.train), ("test", rows.test):
            if len(np.unique(split.examples().targets, axis=0)) < 2:
                raise InputError(
                    f"{task.name} is left with one class only, or none, to {use} on. "
                    + " ".join(task.manifest.notes)
                )

    @property
    def title(self) -> str:
        chosen = self.parameters
        return (
            f"{listing([task.name for task in self.tasks], 3)}, {chosen.preset} preset: "
            f"{plural(len(chosen.seeds), 'seed')}, {plural(chosen.epochs, 'epoch')}, "
            f"{chosen.image_size} px"
        )

    def _used(self, manifest: Manifest) -> np.ndarray:
        used = np.zeros(len(manifest.rows), bool)
        for entry in (entry for entry in self.entries if entry.task.name == manifest.name):
            positions = manifest.rows.position
            for run, *_ in entry.runs.values():
                for split in SPLITS:
                    used |= positions.isin(getattr(run.selection, split).examples().positions)
        return used

    def _results(self, records: dict[str, Record], runs: pd.DataFrame) -> TaskResults:
        return summarise(self.title, self.entries, self.store, records, runs)
