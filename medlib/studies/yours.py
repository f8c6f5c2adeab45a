"""The two experiments on the user's own images, each ending in a model to use."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.readers import polymnist
from medlib.errors import InputError, suggest
from medlib.grid.answer import Recommendation, finalists, recommend
from medlib.grid.results import GridResults
from medlib.grid.study import GridStudy
from medlib.ledger import BLEND_FILES, MODEL_FILES
from medlib.report.style import Plot
from medlib.report.tables import write_csv
from medlib.search.study import SearchStudy
from medlib.sweep.local import export_model
from medlib.tasks import diagnosis
from medlib.tasks.plan import Task
from medlib.tasks.results import TaskResults
from medlib.workers import cpu_worker

PREVIEWED_IMAGES = 6
# A folder's name may have 255 bytes, and a letter up to four.
LONGEST_NAME = 60


class YourGrid(GridStudy):
    name = "your_grid"

    @cached_property
    def kept_weights(self) -> set[str]:
        by_model = (one for series in finalists(self.plan).values() for one in series.values())
        return {run.key for seeds in by_model for parts in seeds for runs in parts for run in runs}

    @property
    def recommendation(self) -> Recommendation | None:
        return recommend(self.plan, self.store, self.records())

    @property
    def extra_files(self) -> list[str]:
        return [f"{place}/{name}" for place in self._folders().values() for name in MODEL_FILES]

    def write_extras(self, results: GridResults, folder: Path) -> None:
        if chosen := self.recommendation:
            for domain, run in chosen.runs.items():
                export_model(folder / self._folders()[domain], [run], self.store, self.devices)

    def _folders(self) -> dict[str, str]:
        """Where each domain's specialist is saved, and under "" the pooled model."""
        domains = self.manifest.domains
        names = [re.sub(r"[^\w-]+", "_", domain)[:LONGEST_NAME] for domain in domains]
        if len({name.casefold() for name in names}) < len(names):
            names = [f"{number}_{name}" for number, name in enumerate(names, 1)]
        return {"": "model"} | {d: f"model/{name}" for d, name in zip(domains, names, strict=True)}


class YourTask(SearchStudy):
    name = "your_task"

    positive_label: str | None = None

    def default_dataset(self, cache: PixelCache) -> Manifest:
        return polymnist.built_in(cache)

    @cached_property
    def tasks(self) -> list[Task]:
        [task] = super().tasks
        if (positive := self.positive_label) and positive not in task.manifest.classes:
            hint = suggest(positive, task.manifest.classes)
            raise InputError(f"positive_label: there is no class {positive!r}. {hint}")
        return [task]

    def preview(self) -> Plot:
        """A few training images, through the very code that will train on them."""
        run, manifest = self.entries[0].first, self.manifests[0]
        labels = manifest.rows.label[run.selection.train.indices()].reset_index(drop=True)
        turns = labels.groupby(labels, observed=True).cumcount().to_numpy()
        shown, job = np.argsort(turns, kind="stable")[:PREVIEWED_IMAGES], run.job()
        with cpu_worker(self.devices) as worker:
            copies = worker.ask("preview", replace(job, train=job.train.take(shown)))
        return diagnosis.model_inputs(manifest.name, copies, labels[shown].tolist())

    @property
    def kept_weights(self) -> set[str]:
        return {run.key for entry in self.entries for runs in entry.runs.values() for run in runs}

    @property
    def extra_files(self) -> list[str]:
        return ["errors.csv", "race.csv", *(f"model/{name}" for name in BLEND_FILES)]

    def write_extras(self, results: TaskResults, folder: Path) -> None:
        """The model that validation chose, and the test images that it gets wrong."""
        if best := results.best():
            write_csv(diagnosis.errors(best).drop(columns="position"), folder / "errors.csv")
            export_model(folder / "model", best.runs, self.store, self.devices, best.blend)
