"""What every study does: check its parameters, cost its runs, train the missing ones."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd

import medlib
from medlib.data.audit import Audit
from medlib.data.manifest import Manifest
from medlib.data.splits import TEST_FRACTION, VALIDATION_FRACTION, settle_splits, split_table
from medlib.errors import DIVERGED, InputError, RunError, listing, notify
from medlib.files import checksum
from medlib.ledger import ABOUT, MODEL_FILES, PLAN
from medlib.out import Out
from medlib.report import tables
from medlib.report.results import Results
from medlib.spec import Recipe, Run, digest_of, settings, versions
from medlib.store import Record, Store
from medlib.studies.parameters import Parameters
from medlib.studies.recordings import Recording
from medlib.sweep.devices import worker_devices
from medlib.sweep.estimate import Cost, estimate_seconds
from medlib.sweep.local import Outcome, run_missing

SPLITS_FILE, PLANNED_SPLITS = "splits.csv", "planned_splits.csv"
WHERE_AND_HOW = {"data", "out", "store", "device", "workers", "slurm", "dry_run", "recorded"}
Checked = TypeVar("Checked", bound=Parameters)
Found = TypeVar("Found", bound=Results)


class Study(ABC, Generic[Checked, Found]):
    """Takes its notebook's parameters as keywords. One that is None is left to the preset."""

    name: ClassVar[str]
    recipe: ClassVar[Recipe]
    presets: ClassVar[dict[str, dict[str, Any]]]
    parameter_type: type[Checked]
    results_type: type[Found]

    def __init__(self, **given: Any) -> None:
        known = self.parameter_type.model_fields
        given = {k: v for k, v in given.items() if v is not None or k not in known}
        self.recording = Recording.asked_for(self.name, given)
        if self.recording:
            # Every notebook sets a preset, which a recording overrules.
            given.pop("preset", None)
            given = {**self.recording.parameters, "data": None} | given
        defaults = {
            "out": Path("results", self.name),
            "epochs": self.recipe.epochs,
            "image_size": self.recipe.preprocessing.image_size,
            "batch_size": self.recipe.batch_size,
        }
        preset = self.presets.get(str(given.get("preset")), self.presets["quick"])
        self.parameters = chosen = self.parameter_type.check(defaults | preset | given)
        self.preprocessing = replace(
            self.recipe.preprocessing,
            image_size=chosen.image_size,
            window=chosen.window,
            views=tuple(chosen.views) if chosen.views else None,
            slices=chosen.slices,
        )
        self.base_recipe = replace(
            self.recipe,
            batch_size=chosen.batch_size,
            epochs=chosen.epochs,
            precision=chosen.precision,
        )
        self.store = Store(chosen.store)
        self.audits: list[Audit] = []
        self.output = Out(chosen.out)

    @classmethod
    def declared(cls, recording: Recording) -> Self:
        """With a recording's parameters, and no data."""
        return cls(**recording.parameters | {"data": None})

    def fingerprint(self) -> str:
        """Changes with anything but the data that would change the results."""
        given = self.parameters.model_dump(mode="json", exclude=WHERE_AND_HOW)
        chosen = {name: value for name, value in given.items() if value not in (None, {})}
        recipe, fractions = settings(self.base_recipe), (VALIDATION_FRACTION, TEST_FRACTION)
        return digest_of(versions(), chosen, recipe, fractions, self.design_settings())

    def design_settings(self) -> object:
        """What decides a study's runs beside its parameters and its recipe, as JSON data."""
        return None

    @property
    def kept_weights(self) -> Collection[str]:
        """The keys of the runs that may be saved as a model."""
        return ()

    def settle(self, manifest: Manifest) -> Manifest:
        """Make the missing splits, audit them, and drop the leaks unless they are to be kept."""
        manifest, audit = settle_splits(manifest, self.parameters.leaks == "drop")
        self.audits.append(audit)
        return manifest

    def recipe_for(self, manifest: Manifest, **changes: Any) -> Recipe:
        """A dataset may have chosen its own CT window, and a saved model has to know it."""
        return replace(self.base_recipe, preprocessing=manifest.source.preprocessing, **changes)

    @property
    @abstractmethod
    def manifests(self) -> list[Manifest]: ...

    @property
    @abstractmethod
    def runs(self) -> dict[str, Run]:
        """The distinct trainings, by key."""

    @property
    @abstractmethod
    def descriptions(self) -> dict[str, str]:
        """Where each training stands in the study, by key."""

    @property
    @abstractmethod
    def title(self) -> str:
        """The data and the scale, which every figure carries."""

    @abstractmethod
    def plan_notes(self) -> list[str]:
        """The study's axes, and what of it cannot be trained or scored."""

    @abstractmethod
    def step_bytes(self, run: Run) -> float:
        """Roughly the memory that a training step takes."""

    @abstractmethod
    def _results(self, records: dict[str, Record], runs: pd.DataFrame) -> Found: ...

    def _finish(self, results: Found, folder: Path) -> None:
        """Write whatever else a study leaves in `out`."""

    def _finish_names(self) -> list[str]:
        """The files that `_finish` may write."""
        return []

    def split_table(self, manifest: Manifest, used: np.ndarray) -> pd.DataFrame:
        return split_table(manifest, used)

    @cached_property
    def devices(self) -> list[str]:
        """On this machine. With Slurm it only times a few steps and saves a model."""
        if self.parameters.slurm:
            return worker_devices("auto", 1)
        return worker_devices(self.parameters.device, self.parameters.workers, self._most_bytes)

    @property
    def _most_bytes(self) -> float:
        return max(map(self.step_bytes, {run.model: run for run in self.runs.values()}.values()))

    @property
    def out(self) -> Path:
        with contextlib.suppress(OSError):
            self.parameters.out.mkdir(parents=True, exist_ok=True)
        return self.parameters.out

    def file_names(self) -> list[str]:
        """All that `run` may write to `out`."""
        names = [f.name for f in fields(self.results_type) if f.type is pd.DataFrame]
        return [
            *(f"{name}.csv" for name in (*names, "splits", "summary")),
            *(PLAN, ABOUT, "summary.tex", *self._finish_names()),
        ]

    def cost(self, stored_too: bool = False) -> Cost:
        """What `run` has left to do, timed on this machine. Writes `plan.csv` and `splits.csv`."""
        if self.recording:
            raise InputError("recorded is set, so there is nothing to train or to cost.")
        records = {} if stored_too else self._records()
        missing = [run for key, run in self.runs.items() if key not in records]
        with self.output as out:
            out.reserve([PLAN, SPLITS_FILE])
            self._write_plan(records)
            if out.had_results:
                self._spare_earlier_splits()
        return Cost(
            len(self.runs),
            len(records),
            sum(run.image_passes for run in missing),
            estimate_seconds(missing, self.store, self.devices),
            self.devices,
            min(len(missing), self.parameters.slurm.jobs) if self.parameters.slurm else 0,
        )

    def run(self, allow_failures: bool = False) -> Found:
        """Train what the store lacks, score it and write the tables to `out`.

        If a training fails, the scores and averages that need it are blank in those tables, and
        `RunError` follows unless failures are allowed.
        """
        if self.parameters.dry_run:
            raise InputError("dry_run is set, so nothing is trained. Call cost() for the plan.")
        with self.output as out:
            out.reserve(self.file_names())
            if self.recording:
                results = self.recording.results(self.results_type)
                self._write(results, self.recording.about)
                out.replace_results(finished=True)
                return results
            self._refuse_to_remove_inputs()
            self._write_plan(self._records())
            outcome = self._train()
            records = self._records()
            runs = tables.run_table(
                self.runs, self.descriptions, records, outcome.trained, outcome.failures
            )
            if records:
                results = self._results(self._usable(records, outcome.failures), runs)
                self._write(results, self._about(results))
                self._finish(results, out.draft)
            else:
                tables.write_csv(runs, out.draft / "runs.csv")
            out.replace_results(finished=bool(records) and (allow_failures or not outcome.failures))
        if not records:
            raise RunError(f"Every training failed: {listing(list(runs.error.unique()), 3, ' ')}")
        if not allow_failures:
            results.raise_failures()
        return results

    def _refuse_to_remove_inputs(self) -> None:
        """An earlier model may be the backbone, as long as a new one takes its place."""
        data = getattr(self.parameters, "data", None)
        inputs = [path for path in (data if isinstance(data, list) else [data]) if path]
        if not self.kept_weights:
            names = (value for key, value in self.parameters if key.endswith("backbone"))
            folders = (
                n for value in names for n in (value if isinstance(value, list) else [value])
            )
            inputs += [Path(folder).expanduser() / MODEL_FILES[0] for folder in folders]
        for path in filter(self.output.would_remove, inputs):
            raise InputError(
                f"out: {path} is an input of this study, and among the results that it would "
                "replace. Choose another out."
            )

    def _write_plan(self, records: dict[str, Record]) -> None:
        plan = tables.run_table(self.runs, self.descriptions, {})
        plan = plan.drop(columns=["trained", "error", "seconds"])
        draft = self.output.draft
        tables.write_csv(plan.assign(stored=[key in records for key in self.runs]), draft / PLAN)
        parts = {m.name: self.split_table(m, self._used(m)) for m in self.manifests}
        splits = pd.concat(parts, names=["dataset"]).reset_index("dataset")
        columns = [*splits.columns[1:], *(["dataset"] if len(parts) > 1 else [])]
        tables.write_csv(splits[columns], draft / SPLITS_FILE)
        (draft / PLANNED_SPLITS).unlink(missing_ok=True)

    def _spare_earlier_splits(self) -> None:
        """They say what the model in `out` was trained on, which a dry run does not change."""
        ours, earlier = self.output.draft / SPLITS_FILE, self.out / SPLITS_FILE
        if not earlier.exists() or checksum(earlier) != checksum(ours):
            ours.rename(ours.with_name(PLANNED_SPLITS))
            if self.parameters.dry_run:
                notify(f"out has earlier results, so this plan's splits are in {PLANNED_SPLITS}.")

    @abstractmethod
    def _used(self, manifest: Manifest) -> np.ndarray:
        """Whether any training reads each of its rows."""

    def _train(self) -> Outcome:
        chosen, runs = self.parameters, self.runs.values()
        if not (slurm := chosen.slurm):
            return run_missing(runs, self.store, self.devices, self.kept_weights)
        from medlib.sweep.slurm import Cluster, run_on_slurm  # submitit needs Unix

        on_node = chosen.device, chosen.workers, self._most_bytes
        cluster = Cluster(slurm.jobs, slurm.time, slurm.setup, slurm.sbatch, *on_node)
        return run_on_slurm(runs, self.store, cluster, self.kept_weights)

    def _write(self, results: Results, about: dict[str, Any]) -> None:
        draft = self.output.draft
        for name, table in results.tables().items():
            tables.write_csv(table, draft / f"{name}.csv")
        results.summary().save(draft, "summary")
        (draft / ABOUT).write_text(json.dumps(about, indent=2), encoding="utf-8")

    def dataset_facts(self) -> dict[str, dict[str, Any]]:
        if self.recording:
            return self.recording.about["datasets"]
        return {
            manifest.name: {
                "images": len(manifest.rows),
                "labels": manifest.classes if manifest.multi_label else manifest.labels,
                "domains": manifest.domains,
                "generated": manifest.generated,
                "notes": manifest.notes,
                "counts": {split: counts.tolist() for split, counts in manifest.counts.items()},
            }
            for manifest in self.manifests
        }

    def _about(self, results: Results) -> dict[str, Any]:
        # Results get shared, and paths can name people.
        hidden = {"data", "out", "store", "backgrounds", "slurm"}
        hidden |= {name for name in dict(self.parameters) if name.endswith("backbone")}
        return {
            "format_version": tables.FORMAT_VERSION,
            "medlib": medlib.__version__,
            "study": self.name,
            "parameters": self.parameters.model_dump(exclude=hidden),
            "datasets": self.dataset_facts(),
            "notes": self.plan_notes(),
            "results": results.facts(),
            "tables": {name: tables.text_columns(t) for name, t in results.tables().items()},
        }

    def _usable(self, records: dict[str, Record], failures: dict[str, str]) -> dict[str, Record]:
        """A rate that diverged has lost its search. One that died leaves the search unfinished."""

        def search(key: str) -> str:
            run = self.runs[key]
            return replace(run, recipe=replace(run.recipe, learning_rate=0)).key

        unfinished = {search(key) for key, why in failures.items() if not why.startswith(DIVERGED)}
        return {k: r for k, r in records.items() if not unfinished or search(k) not in unfinished}

    def _records(self) -> dict[str, Record]:
        return {key: record for key in self.runs if (record := self.store.record(key))}
