"""Med-VTAB's comparison on the user's own images, ending in a model to use."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from medlib.data import polymnist
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.tasks import Entry, Task
from medlib.errors import InputError, suggest
from medlib.ledger import MODEL_FILES
from medlib.models.methods import METHODS
from medlib.report import diagnosis
from medlib.report.style import Plot
from medlib.report.tables import write_csv
from medlib.report.task_results import TaskResults
from medlib.studies.adaptation import AdaptationStudy, task_presets
from medlib.studies.parameters import MethodParameters
from medlib.sweep.local import export_models
from medlib.sweep.pool import Worker

PREVIEWED_IMAGES = 6


class YourTaskParameters(MethodParameters):
    positive_label: str | None = None


class YourTask(AdaptationStudy[YourTaskParameters]):
    name = "your_task"
    parameter_type = YourTaskParameters
    takes_several_tasks = False
    presets = task_presets({"methods": list(METHODS)})

    def __init__(self, **given: object) -> None:
        # Below the paper's scale, a second backbone is downloaded only when it is asked for.
        asked = given.get("methods"), given.get("medical_backbone"), given.get("preset") == "paper"
        if not any(asked):
            given["methods"] = [name for name in METHODS if METHODS[name].second != "medical"]
        super().__init__(**given)

    @property
    def kept_weights(self) -> set[str]:
        return set(self.runs)

    def own_dataset(self, cache: PixelCache) -> Manifest:
        return polymnist.built_in(cache)

    def make_entries(self, task: Task) -> list[Entry]:
        chosen, rows = self.parameters, self.selections(task)
        if (positive := chosen.positive_label) and positive not in task.manifest.classes:
            hint = suggest(positive, task.manifest.classes)
            raise InputError(f"positive_label: there is no class {positive!r}. {hint}")
        return [
            self.entry(task, rows, method, chosen.experts(method, chosen.backbone))
            for method in chosen.methods
        ]

    def preview(self) -> Plot:
        """A few training images, through the very code that will train on them."""
        run, manifest = next(iter(self.runs.values())), self.tasks[0].manifest
        labels = manifest.rows.label[run.selection.train.indices()].reset_index(drop=True)
        turns = labels.groupby(labels, observed=True).cumcount().to_numpy()
        shown = np.argsort(turns, kind="stable")[:PREVIEWED_IMAGES]
        job = run.job()
        with Worker("cpu") as worker:
            views = worker.ask("preview", replace(job, train=job.train.take(shown)))
        return diagnosis.model_inputs(manifest.name, views, labels[shown].tolist())

    def _finish(self, results: TaskResults, folder: Path) -> None:
        """Save the model that validation chose, and the test images that it gets wrong."""
        if best := results.best():
            write_csv(diagnosis.errors(best).drop(columns="position"), folder / "errors.csv")
            export_models({folder / "model": best.run}, self.store, self.devices)

    def _finish_names(self) -> list[str]:
        return ["errors.csv", *(f"model/{name}" for name in MODEL_FILES)]
