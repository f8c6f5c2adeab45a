"""Med-VTAB's experiment: models compared on tasks with fixed splits."""

import os
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator

from medlib.data.manifest import SPLITS, Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers import catalogue
from medlib.data.readers.sources import Source, datasets_in, open_dataset
from medlib.data.readers.table import Columns
from medlib.digests import settings
from medlib.errors import InputError, listing, plural, suggest
from medlib.examples import Selection
from medlib.experiment.parameters import Cap, Datasets, Metric, Presets, Values, if_bracketed
from medlib.experiment.study import Study, Variant
from medlib.models.methods import BUILT
from medlib.recipe import CACHED_COPIES, Augmentation, Cosine, Preprocessing, Recipe
from medlib.spec import Run
from medlib.store import Record
from medlib.sweep.local import Tally
from medlib.tasks.ladder import climbed
from medlib.tasks.plan import Entry, Task
from medlib.tasks.results import TaskResults, outcomes_of, tabulate

PAPER_BACKBONE = "dinov2"
TASK_RECIPE = Recipe(
    Preprocessing(224, "pad", scale_by_maximum=False, smallest_input=0),
    weight_decay=1e-4,
    schedule=Cosine(),
    batch_size=64,
    epochs=100,
)
TASK_PRESETS = Presets(
    scaled={"backbone": "vit-tiny", "max_validation_images": 96},
    quick={"seeds": [42], "epochs": 10, "image_size": 112, "batch_size": 32, "search_rates": False}
    | {"max_train_images": 256, "max_test_images": 500},
    # 200 steps.
    laptop={"seeds": [42, 44, 82], "epochs": 8, "image_size": 96, "batch_size": 16}
    | {"max_train_images": 400, "max_test_images": 600},
    paper={"backbone": PAPER_BACKBONE, "seeds": [42, 44, 82]},
)


class TaskStudy(Study):
    """None leaves `metric` and `flips` to each task."""

    results_type = TaskResults
    recipe = TASK_RECIPE
    presets = TASK_PRESETS
    takes_several_tasks: ClassVar[bool] = True

    data: Datasets | None = None
    label_column: Annotated[str | list[str] | None, BeforeValidator(if_bracketed)] = None
    max_train_images: Cap = None
    max_validation_images: Cap = None
    max_test_images: Cap = None
    metric: Annotated[Metric | dict[str, Metric] | None, BeforeValidator(if_bracketed)] = None
    flips: bool | None = None
    class_weights: bool = False
    search_rates: bool | Literal["once"] = True

    @classmethod
    def complete(cls, given: Values) -> Values:
        if given.get("search_rates") == "once" and "learning_rates" in given:
            raise InputError(
                "search_rates: once makes its own grid, so leave learning_rates unset."
            )
        return super().complete(given)

    def default_dataset(self, cache: PixelCache) -> Manifest:
        raise InputError(
            "data is not set. Med-VTAB's datasets cannot be downloaded for you: give a dataset's "
            "folder, a folder with a subfolder for each class, or a table of images."
        )

    def entries_of(self, task: Task) -> list[Entry]:
        rows = self.selections(task)
        return [self.entry(task, rows, variant) for variant in self.variants]

    def selections(self, task: Task) -> dict[int, Selection]:
        """By seed."""
        most = {split: getattr(self, f"max_{split}_images") for split in SPLITS}
        return {seed: task.scaled(most, seed) for seed in self.seeds}

    def entry(
        self,
        task: Task,
        rows: dict[int, Selection],
        variant: Variant,
        scored: np.ndarray | None = None,
    ) -> Entry:
        """It is scored on its runs' test rows, or on those of them that are given."""
        first, model = rows[self.seeds[0]], variant.model
        for use, split in ("train", first.train), ("test", first.test):
            if len(np.unique(split.examples().targets, axis=0)) < 2:
                raise InputError(
                    f"{task.name} is left with one class only, or none, to {use} on. "
                    + " ".join(task.manifest.notes)
                )
        augmentation = self._augmentation(task)
        copies = CACHED_COPIES if augmentation else 1
        recipes = self.recipes(
            variant,
            task.manifest,
            most_rates=2 if self.search_rates is True else 1,
            augmentation=augmentation,
            cached_copies=copies if BUILT[model.method].cached else None,
            class_weights=self.class_weights,
            validation_metric=task.metric,
        )
        experts = model.backbones[: 1 if BUILT[model.method].second == "side" else 2]
        backbone = " + ".join(expert.name for expert in experts) or "none"
        columns = {"backbone": backbone, "method": variant.method, **variant.axes}
        tested = first.test.indices() if scored is None else scored
        entry = Entry(task, columns, {}, task.manifest.scored(tested))
        for seed, selection in rows.items():
            about = f"{entry}, seed {seed}"
            entry.runs[seed] = tuple(Run(selection, model, one, seed, about) for one in recipes)
        return entry

    def open(
        self,
        place: Path | pd.DataFrame | None,
        preprocessing: Preprocessing,
        with_splits: bool = True,
        domain_header: str = "",
    ) -> Manifest:
        labels = (
            tuple(self.label_column) if isinstance(self.label_column, list) else self.label_column
        )
        columns = Columns(labels, self.domain_column, self.patient_column, self.path_column)
        columns = replace(
            columns, known_domain=domain_header, for_grid=False, with_splits=with_splits
        )
        cache = PixelCache(self.store, preprocessing)
        return open_dataset(Source(place, columns), cache, self.default_dataset)

    @cached_property
    def tasks(self) -> list[Task]:
        manifests = [one for place in self.data or [None] for one in self._read(place)]
        names = [manifest.name for manifest in manifests]
        if len(names) > 1 and not self.takes_several_tasks:
            raise InputError(f"data: {self.name} takes one dataset.")
        if len(set(names)) < len(names):
            raise InputError(f"data: two of these datasets have one name: {listing(names)}.")
        for name in self.metric if isinstance(self.metric, dict) else ():
            if name not in names:
                raise InputError(f"metric: there is no task {name!r}. {suggest(name, names)}")
        return [Task(one.name, one, self._metric_of(one)) for one in manifests]

    @property
    def manifests(self) -> list[Manifest]:
        return [task.manifest for task in self.tasks]

    @property
    def trained_tasks(self) -> list[Task]:
        return self.tasks

    @property
    def entries(self) -> list[Entry]:
        """Where rates are chosen once, as far as the store has chosen them."""
        if self.search_rates != "once":
            return self._entries
        return [climbed(entry, self._on_validation)[0] for entry in self._entries]

    @property
    def runs(self) -> dict[str, Run]:
        runs = [run for entry in self.entries for rates in entry.runs.values() for run in rates]
        first = {run.key: run for run in reversed(runs)}
        return {run.key: first[run.key] for run in runs}

    def sweep(self) -> Tally:
        """Other seeds wait until their rate is chosen."""
        if self.search_rates != "once":
            return super().sweep()
        tally = Tally()
        while due := [run for entry in self._entries for run in self._due(entry)]:
            tally |= self.train_missing(due)
            self._failed.update(tally.failures)
        return tally

    def _due(self, entry: Entry) -> list[Run]:
        entry, is_chosen = climbed(entry, self._on_validation)
        runs = chain(*entry.runs.values()) if is_chosen else entry.runs[entry.first.seed]
        return [run for run in runs if self._on_validation(run) is None]

    def _on_validation(self, run: Run) -> float | None:
        if record := self.store.record(run.key):
            return record.validation_score or 0
        return -1 if run.key in self._failed else None

    @cached_property
    def _failed(self) -> set[str]:
        return set()

    @cached_property
    def _entries(self) -> list[Entry]:
        return [entry for task in self.trained_tasks for entry in self.entries_of(task)]

    @property
    def title(self) -> str:
        return (
            f"{listing([task.name for task in self.tasks], 3)}, {self.preset} preset: "
            f"{plural(len(self.seeds), 'seed')}, {plural(self.epochs, 'epoch')}, "
            f"{self.image_size} px"
        )

    def plan_notes(self) -> list[str]:
        methods = list(dict.fromkeys(entry.method for entry in self.entries))
        notes = self.folder_notes()
        notes.append(f"Methods: {listing(methods, 20, '; ' if ',' in ''.join(methods) else ', ')}.")
        if "lspt" in methods:
            notes.append("lspt is a reconstruction from descriptions, not its authors' code.")
        for task in self.tasks:
            selections, augmentation = self._selections_on(task.name), self._augmentation(task)
            train, validation, test = (max(len(getattr(r, s)) for r in selections) for s in SPLITS)
            mirrored = "mirrored" if augmentation and augmentation.flip else "never mirrored"
            notes.append(
                f"{task.name} is scored by {task.metric}. A run has up to {train:,} training, "
                f"{validation:,} validation and {test:,} test images, {mirrored} in training."
            )
        return notes + self.families.vits.notes()

    def folder_notes(self) -> list[str]:
        absent = [name for name in catalogue.datasets() if name not in self.dataset_facts()]
        notes = [note for found in self._left_in_folders.values() for note in found]
        if self._left_in_folders and absent:
            notes.append(f"Absent, so not run: {listing(absent, 30)}.")
        return notes

    def used(self, manifest: Manifest) -> np.ndarray:
        splits = {getattr(rows, s) for rows in self._selections_on(manifest.name) for s in SPLITS}
        return manifest.rows.position.isin(np.hstack([one.examples().positions for one in splits]))

    def score(self, records: dict[str, Record], runs: pd.DataFrame) -> TaskResults:
        found = {entry: outcomes_of(entry, self.store, records) for entry in self.entries}
        return tabulate(self.title, found, runs)

    def design_settings(self) -> object:
        return CACHED_COPIES, settings(Augmentation())

    def _selections_on(self, name: str) -> list[Selection]:
        entries = (entry for entry in self.entries if entry.task.name == name)
        return [run.selection for entry in entries for run, *_ in entry.runs.values()]

    def _metric_of(self, manifest: Manifest) -> str:
        if (
            named := self.metric.get(manifest.name)
            if isinstance(self.metric, dict)
            else self.metric
        ):
            return named
        return self.usual_metric(manifest)

    def usual_metric(self, manifest: Manifest) -> str:
        if manifest.multi_label or manifest.modality == "X-ray":
            return "auroc"
        return "balanced_accuracy" if self.class_weights else "accuracy"

    def _augmentation(self, task: Task) -> Augmentation | None:
        """A mirror would turn a left kidney into a right one, and spoil PolyMNIST's digits."""
        names = " ".join(task.manifest.classes).casefold()
        has_sides = task.manifest.generated or "left" in names or "right" in names
        flip = not has_sides if self.flips is None else self.flips
        return None if self.augment is False else Augmentation(flip=flip)

    @cached_property
    def _left_in_folders(self) -> dict[Path, list[str]]:
        """For each folder of datasets that was given: what in it is not run."""
        return {}

    def _read(self, place: Path | pd.DataFrame | None) -> list[Manifest]:
        """A dataset, or every usable one in a folder of them."""
        may_hold_several = isinstance(place, Path) and self.takes_several_tasks
        known, others = datasets_in(place) if may_hold_several else ([], [])  # type: ignore[arg-type]
        manifests, notes = [], []
        for inner in known or [place]:  # type: ignore[list-item]
            try:
                manifests.append(
                    self.settle(self.open(inner, self.preprocessing).of_several_classes())
                )
            except InputError as error:
                if len(known) < 2:
                    raise
                reason = " ".join(str(error).splitlines()[:2]).replace(f"{place}{os.sep}", "")
                notes.append(f"{inner.name} is there but cannot be used. {reason}")
        if not manifests:
            raise InputError("\n".join(notes))
        if known and others:
            unknown = "Not a published dataset that medlib knows, so run only if named in data"
            notes.append(f"{unknown}: {listing(others, 30)}.")
        # One dataset alone may only lie in a folder of its own, as its archive left it.
        if isinstance(place, Path) and (len(known) > 1 or notes):
            self._left_in_folders[place] = notes
        return manifests
