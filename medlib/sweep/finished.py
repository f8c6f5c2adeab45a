"""A model that is still in the store, as its trainings, and what a worker can do with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from medlib.handover import Handover
from medlib.spec import Blend, Job, Run
from medlib.store import Store
from medlib.sweep.local import export_jobs
from medlib.workers import Worker, cpu_worker


@dataclass
class Finished:
    runs: Sequence[Run]
    store: Store
    devices: list[str]
    blend: Blend | None = None

    @cached_property
    def jobs(self) -> list[Job]:
        return export_jobs(self.runs, self.store, self.devices)

    def with_familiar(self, handover: Handover) -> Handover:
        """One member tells what is familiar: a frozen one, or else the smallest."""

        def cost(place: int) -> float:
            run = self.runs[place]
            record = self.store.record(run.key)
            return record.sizes["backbone"] if record and not run.recipe.cached_copies else 0

        member = min(range(len(self.jobs)), key=cost)
        with Worker(self.devices[0]) as worker:
            familiar = worker.ask("familiar", self.jobs[member])
        return replace(handover, familiar=familiar and familiar | {"member": np.array([member])})

    def save(self, folder: Path, handover: Handover) -> None:
        handover = self.with_familiar(handover)
        with cpu_worker(self.devices) as worker:
            worker.ask("export", folder, handover, self.blend, *self.jobs)

    def explain(self, squares: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Each square under the heat map of its class."""
        jobs = self.jobs
        with Worker(self.devices[0]) as worker:
            return worker.ask("explain", squares, classes, self.blend, *jobs)
