"""What every study does: cost its runs, train the missing ones, and write what they show."""

import contextlib
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from medlib.data.audit import Audit
from medlib.data.manifest import Facts, Manifest
from medlib.data.splits import TEST_FRACTION, VALIDATION_FRACTION, settle_splits, split_table
from medlib.digests import digest_of, settings
from medlib.errors import InputError
from medlib.experiment import writing
from medlib.experiment.parameters import Parameters
from medlib.ledger import MODEL_FILES
from medlib.models.families import Families, Own, Timm, Vits
from medlib.models.methods import BUILT, OWN, Option
from medlib.out import Out
from medlib.own_code import OwnCode
from medlib.recipe import Preprocessing, Recipe
from medlib.report import tables
from medlib.report.results import Notes, Results, about_datasets
from medlib.spec import ModelSpec, Run, versions
from medlib.store import Record
from medlib.sweep.devices import why_no_gpu, worker_devices
from medlib.sweep.estimate import Cost, estimate_seconds
from medlib.sweep.local import Tally, run_missing
from medlib.sweep.progress import Progress
from medlib.workers import kept_warm

WHERE_AND_HOW = {"data", "out", "store", "device", "workers", "slurm", "dry_run", "recorded"}


@dataclass(frozen=True)
class Variant:
    """A model as a study's tables name it. `own` are the user's `loss` and `augment` for it."""

    method: str
    model: ModelSpec
    axes: Mapping[str, object] = field(default_factory=dict)
    own: Mapping[str, OwnCode] = field(default_factory=dict)


class Study(Parameters):
    """Its fields are its notebook's parameters. A subclass declares the rest."""

    results_type: ClassVar[type[Results]]
    # Whether the user's own code is compared with the built-in models, or takes their place.
    beside_built_in: ClassVar[bool] = True

    @property
    @abstractmethod
    def manifests(self) -> list[Manifest]: ...

    @property
    @abstractmethod
    def runs(self) -> dict[str, Run]:
        """The distinct trainings, by key."""

    @property
    @abstractmethod
    def title(self) -> str:
        """The data and the scale, which every figure carries."""

    @abstractmethod
    def plan_notes(self) -> list[str]:
        """The study's axes, and what of it cannot be trained or scored."""

    @abstractmethod
    def used(self, manifest: Manifest) -> np.ndarray:
        """Whether any training reads each of its rows."""

    @abstractmethod
    def score(self, records: dict[str, Record], runs: pd.DataFrame) -> Results: ...

    @abstractmethod
    def design_settings(self) -> object:
        """What decides a study's runs beside its parameters and its recipe, as JSON data."""

    def split_table(self, manifest: Manifest) -> pd.DataFrame:
        return split_table(manifest, self.used(manifest))

    @property
    def kept_weights(self) -> Collection[str]:
        """The keys of the runs that may be saved as a model."""
        return ()

    @property
    def extra_files(self) -> list[str]:
        """All that `write_extras` may write."""
        return []

    def write_extras(self, results: Any, folder: Path) -> None:
        """Whatever else a study leaves in `out`, such as a model."""

    def built_in(self, methods: list[str]) -> list[Variant]:
        return [self.variant(method, [self.backbone]) for method in methods]

    def variant(
        self, method: str, backbones: Sequence[str], options: Mapping[str, Option] | None = None
    ) -> Variant:
        """A method that needs two experts and is given one also gets `medical_backbone`."""
        if BUILT[method].second == "medical":
            backbones = [*backbones, self.medical_backbone][:2]
        options = self.method_options.get(method, {}) | dict(options or {})
        return Variant(
            method, self.families.of(method, backbones[0]).spec(method, backbones, options)
        )

    @property
    def own_code(self) -> dict[str, OwnCode]:
        code = {"loss": self.loss, "augment": self.augment}
        return {name: value for name, value in code.items() if isinstance(value, OwnCode)}

    @cached_property
    def variants(self) -> list[Variant]:
        """The user's `loss` and `augment` are for their `network`, or else for every method."""
        own = self.own_code
        built_in = self.built_in([method for method in self.methods if method != OWN])
        theirs = []
        if self.network or OWN in self.methods:
            theirs = [replace(self.variant(OWN, [""]), own=own)]
        elif own:
            suffix = f", own {' and '.join(own)}" if self.beside_built_in else ""
            theirs = [replace(one, method=one.method + suffix, own=own) for one in built_in]
        return built_in + theirs if self.beside_built_in else theirs or built_in

    def recipes(
        self, variant: Variant, manifest: Manifest, most_rates: int, **changes: Any
    ) -> list[Recipe]:
        """One for each learning rate. A dataset may have chosen its own CT window."""
        changes |= {"preprocessing": manifest.source.preprocessing, **variant.own}
        if "augment" in variant.own:
            changes |= {"augmentation": None, "shift_fraction": None, "cached_copies": None}
        usual = BUILT[variant.model.method].rates[:most_rates] or [self.recipe.learning_rate]
        rates = self.learning_rates or sorted(usual)
        return [replace(self.base_recipe, learning_rate=rate, **changes) for rate in rates]

    @cached_property
    def families(self) -> Families:
        vits = Vits(self.store, self.image_size, self.side_backbone)
        return Families(Timm(), vits, Own(network=self.network))

    @property
    def preprocessing(self) -> Preprocessing:
        cut: dict = {"window": self.window, "slices": self.slices}
        views = tuple(self.views) if self.views else None
        return replace(self.recipe.preprocessing, image_size=self.image_size, views=views, **cut)

    @property
    def base_recipe(self) -> Recipe:
        return replace(
            self.recipe, batch_size=self.batch_size, epochs=self.epochs, precision=self.precision
        )

    def fingerprint(self) -> str:
        """Changes with anything but the data that would change the results."""
        chosen = {k: v for k, v in self.as_json(WHERE_AND_HOW).items() if v not in (None, {})}
        # Only the methods that a study names, so that a new one outdates no recording.
        methods = [(BUILT[m].rates, BUILT[m].defaults(), BUILT[m].version) for m in self.methods]
        fixed = settings(self.base_recipe), VALIDATION_FRACTION, TEST_FRACTION
        return digest_of(versions(), chosen, methods, fixed, self.design_settings())

    @cached_property
    def audits(self) -> list[Audit]:
        """Of each dataset that has been settled."""
        return []

    def settle(self, manifest: Manifest) -> Manifest:
        """Make the missing splits, audit them, and drop the leaks unless they are to be kept."""
        manifest, audit = settle_splits(manifest, self.leaks == "drop")
        self.audits.append(audit)
        return manifest

    def dataset_facts(self) -> dict[str, Facts]:
        return {manifest.name: manifest.facts() for manifest in self.manifests}

    def about_data(self) -> list[Notes]:
        return about_datasets(self.dataset_facts())

    def about_plan(self) -> Notes:
        return Notes(f"{self.title}.", self.plan_notes())

    @cached_property
    def output(self) -> Out:
        with contextlib.suppress(OSError):  # `Out` says why, once there is something to write
            self.out.mkdir(parents=True, exist_ok=True)
        return Out(self.out)

    @cached_property
    def devices(self) -> list[str]:
        """On this machine. With Slurm it only times a few steps and saves a model."""
        if self.slurm:
            return worker_devices("auto", 1)
        return worker_devices(self.device, self.workers, self._most_bytes())

    def records(self) -> dict[str, Record]:
        return {key: record for key in self.runs if (record := self.store.record(key))}

    def cost(self, stored_too: bool = False) -> Cost:
        """What `run` has left to do, timed on this machine. Writes `plan.csv` and `splits.csv`."""
        records = {} if stored_too else self.records()
        missing = [run for key, run in self.runs.items() if key not in records]
        with self.output as out:
            writing.write_plan(out, self, records, keep_earlier_splits=True)
        return Cost(
            len(self.runs),
            len(records),
            sum(run.image_passes for run in missing),
            self.estimate(missing),
            self.devices,
            min(len(missing), self.slurm.jobs) if self.slurm else 0,
            why_no_gpu() if self.device == "auto" and "cpu" in self.devices else "",
        )

    def estimate(self, missing: list[Run]) -> float:
        return estimate_seconds([missing], self.store, self.devices)

    @kept_warm()
    def train(self) -> Any:
        """Train what the store lacks, and score it. Nothing is written to `out`."""
        if self.dry_run:
            raise InputError("dry_run is set, so nothing is trained. Call cost() for the plan.")
        tally, records = self.sweep(), self.records()
        runs = tables.run_table(self.runs, records, tally.trained, tally.failures)
        trace = "".join({failure.trace: None for failure in tally.failures.values()})
        if not records:
            return Results(self.title, runs, pd.DataFrame(), trace=trace)
        return replace(self.score(self._usable(records, tally), runs), trace=trace)

    @kept_warm()
    def run(self, allow_failures: bool = False) -> Any:
        """Train what the store lacks, score it and write the tables to `out`.

        If a training fails, the scores and averages that need it are blank in those tables, and
        `RunError` follows unless failures are allowed.
        """
        with self.output as out:
            out.reserve([*writing.file_names(self.results_type), *self.extra_files])
            self._refuse_to_remove_inputs()
            writing.write_plan(out, self, self.records())
            results = self.train()
            if is_scored := not results.scores.empty:
                writing.write_results(out, results, writing.about(self, results))
                self.write_extras(results, out.draft)
            else:
                tables.write_csv(results.runs, out.draft / "runs.csv")
            is_accepted = results.failures.empty or (allow_failures and is_scored)
            out.replace_results(finished=is_accepted)
        if not is_accepted:
            results.raise_failures()
        return results

    def sweep(self) -> Tally:
        return self.train_missing(self.runs.values())

    def train_missing(self, runs: Iterable[Run], progress: Progress | None = None) -> Tally:
        if not (slurm := self.slurm):
            return run_missing(runs, self.store, self.devices, self.kept_weights, progress)
        from medlib.sweep.slurm import Cluster, run_on_slurm  # submitit needs Unix

        on_node = self.device, self.workers, self._most_bytes()
        cluster = Cluster(slurm.jobs, slurm.time, slurm.setup, slurm.sbatch, *on_node)
        return run_on_slurm(runs, self.store, cluster, self.kept_weights)

    def _most_bytes(self) -> float:
        kinds = {run.model: run for run in self.runs.values()}
        return max(map(self.families.step_bytes, kinds.values()))

    def _usable(self, records: dict[str, Record], tally: Tally) -> dict[str, Record]:
        """A rate that diverged has lost its search. One that died leaves the search unfinished."""

        def search(key: str) -> str:
            run = self.runs[key]
            return replace(run, recipe=replace(run.recipe, learning_rate=0)).key

        unfinished = {search(key) for key, why in tally.failures.items() if not why.diverged}
        return {k: r for k, r in records.items() if not unfinished or search(k) not in unfinished}

    def _refuse_to_remove_inputs(self) -> None:
        """An earlier model may be the backbone, as long as a new one takes its place."""
        given = self.as_json(())
        inputs = [Path(path) for path in np.ravel(given["data"] or [])]
        inputs += [Path(path) for path in np.ravel(given.get("unlabelled") or [])]
        if not self.kept_weights:
            names = (np.ravel(value) for key, value in given.items() if key.endswith("backbone"))
            inputs += [Path(name, MODEL_FILES[0]).expanduser() for some in names for name in some]
        for path in filter(self.output.would_remove, inputs):
            raise InputError(
                f"out: {path} is an input of this study, and among the results that it would "
                "replace. Choose another out."
            )
