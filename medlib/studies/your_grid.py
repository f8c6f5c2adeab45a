"""The multi-domain paper's MedMNIST study on the user's own images, ending in a model to use."""

import re
from functools import cached_property
from pathlib import Path

from medlib.ledger import MODEL_FILES
from medlib.report.answer import Recommendation, finalists, recommend
from medlib.report.grid_results import GridResults
from medlib.studies.grid import GridStudy
from medlib.studies.parameters import GridParameters
from medlib.sweep.local import export_models

# A folder's name may have 255 bytes, and a letter up to four.
LONGEST_NAME = 60


class YourGrid(GridStudy[GridParameters]):
    name = "your_grid"
    parameter_type = GridParameters
    recommendation: Recommendation | None = None

    @cached_property
    def kept_weights(self) -> set[str]:
        seeds = (parts for model in finalists(self.plan).values() for parts in model)
        return {run.key for parts in seeds for candidates in parts for run in candidates}

    def _finish(self, results: GridResults, folder: Path) -> None:
        """Save the pooled model as `out/model`, or specialists as `out/model/DOMAIN`."""
        self.recommendation = chosen = recommend(self.plan, self.store, self._records())
        if chosen:
            runs = {folder / self._model_folders[name]: run for name, run in chosen.runs.items()}
            export_models(runs, self.store, self.devices)

    def _finish_names(self) -> list[str]:
        return [f"{place}/{name}" for place in self._model_folders.values() for name in MODEL_FILES]

    @cached_property
    def _model_folders(self) -> dict[str, str]:
        """By domain, with the pooled model's under ""."""
        domains = self.manifest.domains
        names = [re.sub(r"[^\w-]+", "_", domain)[:LONGEST_NAME] for domain in domains]
        if len({name.casefold() for name in names}) < len(names):
            names = [f"{number}_{name}" for number, name in enumerate(names, 1)]
        return {"": "model"} | {d: f"model/{name}" for d, name in zip(domains, names, strict=True)}
