"""Ways to adapt a pretrained ViT, compared on tasks with fixed splits."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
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
from medlib.errors import InputError, listing, plural, suggest
from medlib.models import checkpoints
from medlib.models.methods import METHODS
from medlib.report.task_results import TaskResults, summarise
from medlib.spec import (
    Augmentation,
    Backbone,
    Cosine,
    ModelSpec,
    Preprocessing,
    Recipe,
    Run,
    Selection,
)
from medlib.store import Record
from medlib.studies.parameters import TaskParameters
from medlib.studies.study import Study

CACHED_VIEWS = 4
PAPER_BACKBONE = "dinov2"
PAPER_FAMILIES = "dinov2", "mae", "moco-v3"
_SMALL = {"backbone": "vit-tiny", "image_size": 112, "batch_size": 32}
PRESETS: dict[str, dict[str, Any]] = {
    "quick": _SMALL
    | {"seeds": [42], "epochs": 10}
    | {"max_train_images": 256, "max_validation_images": 96, "max_test_images": 500},
    "laptop": _SMALL
    | {"seeds": [42, 44, 82], "epochs": 10}
    | {"max_train_images": 448, "max_validation_images": 128, "max_test_images": 1000},
    "paper": {"backbone": PAPER_BACKBONE, "seeds": [42, 44, 82]},
}

Checked = TypeVar("Checked", bound=TaskParameters)


def task_presets(every: dict[str, Any], **changes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: values | every | changes.get(name, {}) for name, values in PRESETS.items()}


class AdaptationStudy(Study[Checked, TaskResults]):
    recipe = Recipe(
        Preprocessing(224, "pad", scale_by_maximum=False, smallest_input=0),
        weight_decay=1e-4,
        schedule=Cosine(),
        batch_size=64,
        epochs=100,
    )
    takes_several_tasks: ClassVar[bool] = True

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._vits: dict[str, Backbone] = {}
        self._folder_notes: list[str] = []

    @abstractmethod
    def make_entries(self, task: Task) -> list[Entry]: ...

    def own_dataset(self, cache: PixelCache) -> Manifest:
        raise InputError(
            "data is not set. Med-VTAB's datasets cannot be downloaded for you: give a dataset's "
            "folder, a folder with a subfolder for each class, or a table of images."
        )

    @cached_property
    def tasks(self) -> list[Task]:
        chosen = self.parameters
        manifests = [m for path in chosen.data or [None] for m in self._read(path)]  # type: ignore[list-item]
        names = [manifest.name for manifest in manifests]
        if len(names) > 1 and not self.takes_several_tasks:
            raise InputError(f"data: {self.name} takes one dataset.")
        if len(set(names)) < len(names):
            raise InputError(f"data: two of these datasets have one name: {listing(names)}.")
        named = (
            chosen.metric
            if isinstance(chosen.metric, dict)
            else dict.fromkeys(names, chosen.metric)
        )
        if unknown := [name for name in named if name not in names]:
            raise InputError(
                f"metric: there is no task {unknown[0]!r}. {suggest(unknown[0], names)}"
            )

        def metric(manifest: Manifest) -> str:
            if manifest.multi_label or manifest.modality == "X-ray":
                return "auroc"
            return "balanced_accuracy" if chosen.class_weights else "accuracy"

        return [Task(m.name, m, named.get(m.name) or metric(m)) for m in manifests]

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
        absent = [name for name in catalogue.datasets() if name not in {m.name for m in manifests}]
        self._folder_notes += unusable + [
            f"{what}: {listing(names, 30)}."
            for what, names in {
                "Absent, so not run": absent,
                "Not a published dataset that medlib knows, so run only if named in data": others,
            }.items()
            if names
        ]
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

    def vit(self, name: str) -> Backbone:
        if name not in self._vits:
            backbone = checkpoints.find_vit(name, self.store)
            if (patch := checkpoints.geometry(backbone)["patch"]) > self.parameters.image_size:
                raise InputError(
                    f"image_size: {backbone.name} needs {patch} px or more, one patch."
                )
            # Tables tell backbones apart by name, and many checkpoints are called best.pth.
            if any(v.name == backbone.name and v != backbone for v in self._vits.values()):
                backbone = replace(backbone, name=f"{backbone.name} ({len(self._vits) + 1})")
            self._vits[name] = backbone
        return self._vits[name]

    def selection(self, task: Task) -> Selection:
        return task.scaled({s: getattr(self.parameters, f"max_{s}_images") for s in SPLITS})

    def entry(
        self,
        task: Task,
        rows: Selection,
        method: str,
        backbones: Sequence[str],
        scored: np.ndarray | None = None,
        **axes: Any,
    ) -> Entry:
        """`backbones` has one ViT, or two experts. The axis `prompt_length` sets that option."""
        chosen, facts = self.parameters, METHODS[method]
        for use, split in ("train", rows.train), ("test", rows.test):
            if len(np.unique(split.examples().targets, axis=0)) < 2:
                raise InputError(
                    f"{task.name} is left with one class only, or none, to {use} on. "
                    + " ".join(task.manifest.notes)
                )
        options = facts.defaults() | chosen.method_options.get(method, {})
        if "prompt_length" in axes:
            options["length"] = axes["prompt_length"]
        networks = [self.vit(name) for name in backbones]
        name = " + ".join(network.name for network in networks)
        if options.get("fusion") == "block":
            _check_coupling(*networks)
        if facts.second == "side":
            networks.append(self._side_network)
        model = ModelSpec(tuple(networks), method, tuple(sorted(options.items())))
        recipe = self.recipe_for(
            task.manifest,
            augmentation=Augmentation(flip=self._flips(task)) if chosen.augment else None,
            cached_views=(CACHED_VIEWS if chosen.augment else 1) if facts.cached else None,
            class_weights=chosen.class_weights,
            validation_metric=task.metric,
        )
        rates = chosen.learning_rates or sorted(
            facts.rates[: 1 if chosen.preset == "quick" else None]
        )
        runs = {
            seed: tuple(
                Run(rows, model, replace(recipe, learning_rate=rate), seed) for rate in rates
            )
            for seed in chosen.seeds
        }
        columns = {"backbone": name, "method": method, **axes}
        return Entry(
            task,
            columns,
            runs,
            task.manifest.scored(rows.test.indices() if scored is None else scored),
        )

    @property
    def title(self) -> str:
        chosen = self.parameters
        return (
            f"{listing([task.name for task in self.tasks], 3)}, {chosen.preset} preset: "
            f"{plural(len(chosen.seeds), 'seed')}, {plural(chosen.epochs, 'epoch')}, "
            f"{chosen.image_size} px"
        )

    def plan_notes(self) -> list[str]:
        methods = list(dict.fromkeys(str(entry.columns["method"]) for entry in self.entries))
        notes = [*self._folder_notes, f"Methods: {listing(methods, 20)}."]
        if "lspt" in methods:
            notes.append("lspt is a reconstruction from descriptions, not its authors' code.")
        for task in self.tasks:
            sizes = [
                run.selection
                for e in self.entries
                if e.task is task
                for [run, *_] in e.runs.values()
            ]
            train, validation, test = (max(len(getattr(r, s)) for r in sizes) for s in SPLITS)
            mirrored = (
                "mirrored" if self.parameters.augment and self._flips(task) else "never mirrored"
            )
            notes.append(
                f"{task.name} is scored by {task.metric}. A run has up to {train:,} training, "
                f"{validation:,} validation and {test:,} test images, {mirrored} in training."
            )
        for name, backbone in self._vits.items():
            stands_in = name.partition(":")[0] not in PAPER_FAMILIES
            notes.append(
                checkpoints.describe(backbone) + " A stand-in for the paper's." * stands_in
            )
        return notes

    def step_bytes(self, run: Run) -> float:
        """About 16 vectors are kept for each token in each block."""
        vits = run.model.backbones[: 2 if METHODS[run.model.method].second == "medical" else 1]
        prompts = float(dict(run.model.options).get("length", 0))
        return sum(
            64 * run.recipe.batch_size * shape["width"] * shape["depth"]
            * ((self.parameters.image_size / shape["patch"]) ** 2 + prompts)
            for shape in map(checkpoints.geometry, vits)
        )  # fmt: skip

    def _results(self, records: dict[str, Record], runs: pd.DataFrame) -> TaskResults:
        return summarise(self.title, self.entries, self.store, records, runs)

    def _flips(self, task: Task) -> bool:
        """A mirror would turn a left kidney into a right one."""
        if self.parameters.flips is not None:
            return self.parameters.flips
        names = " ".join(task.manifest.classes).casefold()
        return "left" not in names and "right" not in names

    @cached_property
    def _side_network(self) -> Backbone:
        return checkpoints.find_side_network(self.parameters.side_backbone, self.store)


def _check_coupling(general: Backbone, medical: Backbone) -> None:
    one, other = checkpoints.geometry(general), checkpoints.geometry(medical)
    names = {"width": "width", "depth": "depth", "leading": "leading tokens", "pooling": "pooling"}
    if unequal := [f"{names[k]} {one[k]} against {other[k]}" for k in names if one[k] != other[k]]:
        raise InputError(
            f"{general.name} and {medical.name} cannot be coupled block by block: "
            f"{listing(unequal)}. Set fusion to 'output', which takes any pair."
        )
