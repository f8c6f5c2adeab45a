"""Ways to adapt a pretrained ViT, compared on tasks with fixed splits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from medlib.data.manifest import SPLITS, Manifest
from medlib.data.tasks import Entry, Task
from medlib.errors import InputError, listing, suggest
from medlib.models.methods import METHODS
from medlib.spec import (
    Augmentation,
    Cosine,
    Preprocessing,
    Recipe,
    Run,
    Selection,
    settings,
)
from medlib.studies.parameters import TaskParameters
from medlib.studies.tasks import TaskStudy
from medlib.studies.vits import Vits

CACHED_VIEWS = 4
PAPER_BACKBONE = "dinov2"
_SMALL = {"backbone": "vit-tiny", "image_size": 112, "batch_size": 32}
PRESETS: dict[str, dict[str, Any]] = {
    "quick": _SMALL
    | {"seeds": [42], "epochs": 10, "search_rates": False}
    | {"max_train_images": 256, "max_validation_images": 96, "max_test_images": 500},
    "laptop": _SMALL
    # 200 steps.
    | {"seeds": [42, 44, 82], "epochs": 8, "batch_size": 16, "image_size": 96}
    | {"max_train_images": 400, "max_validation_images": 96, "max_test_images": 600},
    "paper": {"backbone": PAPER_BACKBONE, "seeds": [42, 44, 82]},
}

Checked = TypeVar("Checked", bound=TaskParameters)


def task_presets(every: dict[str, Any], **changes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: values | every | changes.get(name, {}) for name, values in PRESETS.items()}


class AdaptationStudy(TaskStudy[Checked]):
    recipe = Recipe(
        Preprocessing(224, "pad", scale_by_maximum=False, smallest_input=0),
        weight_decay=1e-4,
        schedule=Cosine(),
        batch_size=64,
        epochs=100,
    )

    @cached_property
    def vits(self) -> Vits:
        return Vits(self.store, self.parameters.image_size, self.parameters.side_backbone)

    def metric(self, manifest: Manifest) -> str:
        given = self.parameters.metric
        if named := given.get(manifest.name) if isinstance(given, dict) else given:
            return named
        if manifest.multi_label or manifest.modality == "X-ray":
            return "auroc"
        return "balanced_accuracy" if self.parameters.class_weights else "accuracy"

    @cached_property
    def tasks(self) -> list[Task]:
        tasks, given = super().tasks, self.parameters.metric
        names = [task.name for task in tasks]
        for name in given if isinstance(given, dict) else ():
            if name not in names:
                raise InputError(f"metric: there is no task {name!r}. {suggest(name, names)}")
        return tasks

    def design_settings(self) -> object:
        """Only the methods that a study names, so that a new one outdates no recording."""
        named = getattr(self.parameters, "methods", ["vpt-deep"])
        methods = {
            name: (METHODS[name].rates, METHODS[name].defaults(), METHODS[name].version)
            for name in named
        }
        return methods, CACHED_VIEWS, settings(Augmentation())

    def entry(
        self,
        task: Task,
        rows: dict[int, Selection],
        method: str,
        backbones: Sequence[str],
        scored: np.ndarray | None = None,
        **axes: Any,
    ) -> Entry:
        """`backbones` has one ViT, or two experts. The axis `prompt_length` sets that option."""
        chosen, facts = self.parameters, METHODS[method]
        self.require_classes(task, rows)
        options = dict(chosen.method_options.get(method, {}))
        if "prompt_length" in axes:
            options["length"] = axes["prompt_length"]
        model = self.vits.model(method, backbones, options)
        name = " + ".join(self.vits.vit(name).name for name in backbones)
        recipe = self.recipe_for(
            task.manifest,
            augmentation=Augmentation(flip=self._flips(task)) if chosen.augment else None,
            cached_views=(CACHED_VIEWS if chosen.augment else 1) if facts.cached else None,
            class_weights=chosen.class_weights,
            validation_metric=task.metric,
        )
        rates = chosen.learning_rates or sorted(facts.rates[: None if chosen.search_rates else 1])
        runs = {
            seed: tuple(
                Run(rows[seed], model, replace(recipe, learning_rate=rate), seed) for rate in rates
            )
            for seed in chosen.seeds
        }
        columns = {"backbone": name, "method": method, **axes}
        return Entry(
            task,
            columns,
            runs,
            task.manifest.scored(
                rows[chosen.seeds[0]].test.indices() if scored is None else scored
            ),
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
        return notes + self.vits.notes()

    def step_bytes(self, run: Run) -> float:
        return self.vits.step_bytes(run)

    def _flips(self, task: Task) -> bool:
        """A mirror would turn a left kidney into a right one, and spoil PolyMNIST's digits."""
        if self.parameters.flips is not None:
            return self.parameters.flips
        names = " ".join(task.manifest.classes).casefold()
        return not (task.manifest.generated or "left" in names or "right" in names)
