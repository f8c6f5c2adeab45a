"""Studies that neither paper has."""

from dataclasses import replace
from typing import Annotated

from medlib.book.replay import Chapter
from medlib.data.manifest import Manifest
from medlib.data.splits import for_development, handle_leaks, settle_splits
from medlib.experiment.parameters import PAPER_RESNET, Presets, Several, one_of
from medlib.grid.plan import CORRECTED, MATCHED, MODELS, POOLED, REMEDIES, SPECIALIZED
from medlib.grid.study import GRID_PRESETS, PAPER_GRID, PAPER_SEEDS, SMALL_VIT, GridStudy
from medlib.models.methods import STOCK
from medlib.recipe import Recipe
from medlib.tasks.plan import Entry, Task
from medlib.tasks.study import PAPER_BACKBONE, TASK_RECIPE, TaskStudy


class Developed(Chapter, GridStudy):
    """A study of a method of our own. With `development`, it never reads the test split."""

    development: bool = False

    def settle(self, manifest: Manifest) -> Manifest:
        settled = super().settle(manifest)
        return super().settle(for_development(settled)) if self.development else settled


class BeyondShortcut(Developed):
    """Ways to stop a pooled model from learning that a class never occurs in a domain."""

    name = "beyond_shortcut"
    presets = GRID_PRESETS.changed(
        scaled={"models": [POOLED, CORRECTED], "percent_count": 1},
        paper={"models": [POOLED, CORRECTED, *REMEDIES]},
    )

    models: Several[Annotated[str, one_of(*MODELS, *REMEDIES)]]


class BeyondFairSpecialists(Chapter, GridStudy):
    """Specialists that take as many optimiser steps as the pooled model."""

    name = "beyond_fair_specialists"
    presets = GRID_PRESETS.changed(
        every={"models": [POOLED, SPECIALIZED, MATCHED]},
        scaled={"ood_levels": [0, 85], "epochs": 10},
    )


class BeyondFoundation(Chapter, GridStudy):
    """The grid with Med-VTAB's models. Nothing is augmented, so a linear head caches one copy."""

    name = "beyond_foundation"
    recipe = replace(TASK_RECIPE, epochs=20)
    presets = GRID_PRESETS.changed(
        every={"methods": ["linear"]},
        scaled=SMALL_VIT,
        laptop=PAPER_GRID,
        paper={"backbone": PAPER_BACKBONE},
    )


class BeyondChecks(Chapter, TaskStudy):
    """The grid's ResNet-18 on whole datasets, with their leaks kept and dropped."""

    name = "beyond_checks"
    recipe = Recipe()
    presets = Presets(
        every={"methods": [STOCK], "backbone": PAPER_RESNET, "augment": False}
        | {"metric": "balanced_accuracy"},
        quick={"seeds": PAPER_SEEDS[:1], "epochs": 10},
        laptop={"seeds": PAPER_SEEDS[:3], "epochs": 10},
        paper={"seeds": PAPER_SEEDS},
    )
    beside_built_in = False

    def settle(self, manifest: Manifest) -> Manifest:
        manifest, audit = settle_splits(manifest, drop_leaks=False)
        self.audits.append(audit)
        return manifest

    def entries_of(self, task: Task) -> list[Entry]:
        entries = []
        for leaks in "keep", "drop":
            version = replace(task, manifest=handle_leaks(task.manifest, leaks == "drop"))
            variant = replace(self.variants[0], axes={"leaks": leaks})
            entry = self.entry(version, self.selections(version), variant)
            entries += [
                replace(entry, task=replace(version, metric=m)) for m in ("accuracy", "auroc")
            ]
        return entries

    def plan_notes(self) -> list[str]:
        twice = "Each dataset is trained on twice: as published, and with its leaks dropped."
        return [*self.folder_notes(), twice]
