"""What every study does: check its parameters, cost its runs, train the missing ones."""

import json
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import pandas as pd

import medlib
from medlib.errors import InputError, RunError, listing, plural
from medlib.report import tables
from medlib.spec import Recipe, Run
from medlib.store import Record, Store
from medlib.studies.parameters import Parameters
from medlib.sweep.estimate import describe_duration, estimate_seconds
from medlib.sweep.local import run_missing
from medlib.sweep.pool import worker_devices

Checked = TypeVar("Checked", bound=Parameters)


@dataclass(frozen=True)
class Cost:
    trainings: int
    stored: int
    image_passes: int
    seconds: float
    devices: list[str]

    def __str__(self) -> str:
        plan = (
            f"{plural(self.trainings, 'distinct training')}: {self.stored:,} already stored, "
            f"{self.trainings - self.stored:,} to train."
        )
        if self.trainings == self.stored:
            return plan
        workers = plural(len(self.devices), "CPU worker" if "cpu" in self.devices else "GPU worker")
        return (
            f"{plan}\nEstimated time: about {describe_duration(self.seconds)} on {workers}, "
            f"for {self.image_passes:,} passes over a training image."
        )


class Study(ABC, Generic[Checked]):
    """Takes its notebook's parameters as keywords. One that is None is left to the preset."""

    name: ClassVar[str]
    recipe: ClassVar[Recipe]
    presets: ClassVar[dict[str, dict[str, Any]]]
    parameter_type: type[Checked]

    def __init__(self, **given: Any) -> None:
        known = self.parameter_type.model_fields
        given = {k: v for k, v in given.items() if v is not None or k not in known}
        defaults = {
            "out": Path("results", self.name),
            "epochs": self.recipe.epochs,
            "image_size": self.recipe.preprocessing.image_size,
            "batch_size": self.recipe.batch_size,
            "learning_rates": [self.recipe.learning_rate],
        }
        preset = self.presets.get(str(given.get("preset")), self.presets["quick"])
        self.parameters = chosen = self.parameter_type.check(defaults | preset | given)
        self.preprocessing = replace(self.recipe.preprocessing, image_size=chosen.image_size)
        self.recipes = [
            replace(
                self.recipe,
                preprocessing=self.preprocessing,
                learning_rate=rate,
                batch_size=chosen.batch_size,
                epochs=chosen.epochs,
            )
            for rate in chosen.learning_rates
        ]
        self.devices = worker_devices(chosen.device, chosen.workers, self.recipes[0])
        self.store = Store(chosen.store)

    @property
    @abstractmethod
    def runs(self) -> dict[str, Run]:
        """The distinct trainings, by key."""

    @abstractmethod
    def describe(self, key: str) -> str:
        """Where a training stands in the study."""

    @cached_property
    def out(self) -> Path:
        try:
            self.parameters.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"out: cannot make {self.parameters.out} ({error.strerror})."
            ) from None
        return self.parameters.out

    def cost(self) -> Cost:
        """What `run` has left to do, timed on this machine. Lists the trainings in `plan.csv`."""
        records = self._records()
        missing = [run for key, run in self.runs.items() if key not in records]
        plan = tables.run_table(self.runs, self.describe, {}).assign(
            stored=[key in records for key in self.runs]
        )
        tables.write_csv(plan.drop(columns=["trained", "error", "seconds"]), self.out / "plan.csv")
        return Cost(
            len(self.runs),
            len(records),
            sum(run.image_passes for run in missing),
            estimate_seconds(missing, self.store, self.devices),
            self.devices,
        )

    def _train(self) -> tuple[dict[str, Record], pd.DataFrame]:
        """Train what is missing. Returns the finished runs' records, and `runs.csv`."""
        if self.parameters.dry_run:
            raise InputError("dry_run is set, so nothing is trained. Call cost() for the plan.")
        out = self.out
        outcome = run_missing(self.runs.values(), self.store, self.devices)
        records = self._records()
        runs = tables.run_table(
            self.runs, self.describe, records, outcome.trained, outcome.failures
        )
        if not records:
            tables.write_csv(runs, out / "runs.csv")
            raise RunError(f"Every training failed: {listing(list(runs.error.unique()), 3, ' ')}")
        return records, runs

    def _export(self, run: Run, folder: Path) -> Path:
        """Studies keep predictions only, so the first export of a run trains it again."""
        if error := run_missing([run], self.store, self.devices, keep_models=True).failures:
            raise RunError(f"{self.describe(run.key)} {error[run.key]}")
        return Path(shutil.copytree(self.store.model_folder(run.key), folder, dirs_exist_ok=True))

    def _write(self, results: dict[str, pd.DataFrame], about: dict[str, Any]) -> None:
        for name, table in results.items():
            tables.write_csv(table, self.out / f"{name}.csv")
        tables.write_latex(results["summary"], self.out / "summary.tex")
        # Results get shared, and paths can name people.
        settings = self.parameters.model_dump(exclude={"data", "out", "store", "backgrounds"})
        settings["backbone"] = Path(self.parameters.backbone).name
        header = {"format_version": tables.FORMAT_VERSION, "medlib": medlib.__version__}
        text = json.dumps(header | {"study": self.name, "parameters": settings} | about, indent=2)
        (self.out / "study.json").write_text(text, encoding="utf-8")

    def _records(self) -> dict[str, Record]:
        return {key: record for key in self.runs if (record := self.store.record(key))}
