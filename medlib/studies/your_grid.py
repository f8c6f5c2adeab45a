"""The class × domain experiment on the user's own images, ending in a model to use."""

import re
from functools import cached_property
from pathlib import Path

from medlib.grid.answer import Recommendation, finalists, recommend
from medlib.grid.results import GridResults
from medlib.grid.study import GridStudy
from medlib.ledger import MODEL_FILES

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
                self.write_model(run, folder / self._folders()[domain])

    def _folders(self) -> dict[str, str]:
        """Where each domain's specialist is saved, and under "" the pooled model."""
        domains = self.manifest.domains
        names = [re.sub(r"[^\w-]+", "_", domain)[:LONGEST_NAME] for domain in domains]
        if len({name.casefold() for name in names}) < len(names):
            names = [f"{number}_{name}" for number, name in enumerate(names, 1)]
        return {"": "model"} | {d: f"model/{name}" for d, name in zip(domains, names, strict=True)}
