"""The multi-domain paper's MedMNIST study on the user's own images, ending in a model to use."""

import re
from functools import cached_property

from medlib.models.backbones import CONFIG
from medlib.report.answer import Recommendation, finalists, recommend
from medlib.report.grid_results import GridResults
from medlib.studies.grid import GridStudy
from medlib.studies.parameters import GridParameters
from medlib.sweep.local import export_models


class YourGrid(GridStudy[GridParameters]):
    name = "your_grid"
    parameter_type = GridParameters
    recommendation: Recommendation | None = None

    @cached_property
    def kept_weights(self) -> set[str]:
        seeds = (parts for model in finalists(self.plan).values() for parts in model)
        return {run.key for parts in seeds for candidates in parts for run in candidates}

    def _finish(self, results: GridResults) -> None:
        """Save the pooled model as `out/model`, or specialists as `out/model/DOMAIN`."""
        self.recommendation = chosen = recommend(self.plan, self.store, self._records())
        if not chosen:
            return
        root = self.out / "model"
        # An earlier run may have chosen otherwise, and a folder without a config is no model.
        for config in [*root.glob(CONFIG), *root.glob(f"*/{CONFIG}")]:
            config.unlink()
        names = [re.sub(r"[^\w-]+", "_", domain) for domain in chosen.runs]
        if len({name.casefold() for name in names}) < len(names):
            names = [f"{number}_{name}" for number, name in enumerate(names, 1)]
        folders = {root / name: run for name, run in zip(names, chosen.runs.values(), strict=True)}
        export_models(folders, self.store, self.devices)
