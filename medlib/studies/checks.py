"""The grid studies' ResNet-18 on whole datasets, to set beside scores from outside."""

from dataclasses import replace

from medlib.data.manifest import Manifest
from medlib.data.splits import handle_leaks, settle_splits
from medlib.data.tasks import Entry, Task
from medlib.models.backbones import find_backbone
from medlib.models.methods import STOCK
from medlib.spec import ModelSpec, Recipe, Run
from medlib.studies.grid import PAPER_SEEDS, resnet_step_bytes
from medlib.studies.parameters import PAPER_RESNET, DatasetsParameters, Name
from medlib.studies.tasks import TaskStudy


class ChecksParameters(DatasetsParameters):
    backbone: Name = PAPER_RESNET


class BeyondChecks(TaskStudy[ChecksParameters]):
    """Each dataset is run with its leaks kept and dropped, and scored by accuracy and AUROC."""

    name = "beyond_checks"
    parameter_type = ChecksParameters
    recipe = Recipe()
    presets = {  # noqa: RUF012
        "quick": {"seeds": PAPER_SEEDS[:1], "epochs": 10},
        "laptop": {"seeds": PAPER_SEEDS[:3], "epochs": 10},
        "paper": {"seeds": PAPER_SEEDS},
    }

    def settle(self, manifest: Manifest) -> Manifest:
        manifest, audit = settle_splits(manifest, drop_leaks=False)
        self.audits.append(audit)
        return manifest

    def make_entries(self, task: Task) -> list[Entry]:
        chosen, entries = self.parameters, []
        model = ModelSpec((find_backbone(chosen.backbone),))
        rates = chosen.learning_rates or [self.recipe.learning_rate]
        recipes = [self.recipe_for(task.manifest, learning_rate=rate) for rate in rates]
        for leaks in "keep", "drop":
            version = replace(task, manifest=handle_leaks(task.manifest, leaks == "drop"))
            rows = self.selections(version)
            self.require_classes(version, rows)
            runs = {
                s: tuple(Run(rows[s], model, recipe, s) for recipe in recipes) for s in chosen.seeds
            }
            columns: dict = {"backbone": model.backbones[0].name, "method": STOCK, "leaks": leaks}
            scored = version.manifest.scored(rows[chosen.seeds[0]].test.indices())
            for metric in "accuracy", "auroc":
                entries.append(Entry(replace(version, metric=metric), columns, runs, scored))
        return entries

    def plan_notes(self) -> list[str]:
        twice = "Each dataset is trained on twice: as published, and with its leaks dropped."
        return [*self._folder_notes, twice]

    def step_bytes(self, run: Run) -> float:
        return resnet_step_bytes(run)
