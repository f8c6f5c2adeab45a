"""The book's recorded runs: how each is declared, and the object that plays one back."""

import json
import tomllib
from dataclasses import fields
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

import medlib
from medlib.data.assembly import manifest_of_facts
from medlib.data.manifest import Facts
from medlib.errors import InputError, listing, plural, suggest
from medlib.experiment import writing
from medlib.experiment.parameters import Values
from medlib.experiment.study import Study
from medlib.ledger import ABOUT
from medlib.report import tables
from medlib.report.results import Notes, about_datasets

FOLDER = Path(str(files("medlib.recorded")))
UNLESS_DATA = "unless data"
NOT_PARAMETERS = "design", "carried", "revised"


@cache
def declarations() -> dict[str, dict]:
    return tomllib.loads((FOLDER / "recordings.toml").read_text(encoding="utf-8"))


def declared(name: str) -> tuple[str, Values]:
    """A recording's study, which it is named for, and its parameters, with keys as `data`."""
    if name not in (known := declarations()["recordings"]):
        raise InputError(f"recorded: there is no {name!r}. {suggest(name, known)}")
    shared = declarations().get("designs", {}).get(known[name].get("design"), {})
    parameters = {key: value for key, value in known[name].items() if key not in NOT_PARAMETERS}
    return name.partition("-")[0], {"preset": "laptop"} | shared | parameters


def made() -> list[str]:
    """The recordings that are not only declared."""
    return [name for name in declarations()["recordings"] if (FOLDER / name / ABOUT).exists()]


class Chapter(Study):
    """A study that the book has recorded. With `recorded`, making one gives its `Replay`."""

    recorded: Annotated[bool, BeforeValidator(lambda given: given != UNLESS_DATA and given)] = False

    def __new__(cls, **given: Any) -> Any:
        name = str(given.get("recorded") or False)
        name = str(given.get("data") is None) if name == UNLESS_DATA else name
        if name.lower() in ("false", "no", "0"):
            return super().__new__(cls)
        return Replay(cls, cls.name if name.lower() in ("true", "yes", "1") else name, given)


class Replay:
    """It answers from a recording's files, and otherwise as the study that was recorded would."""

    audits = ()

    def __init__(self, kind: type[Study], recording: str, given: Values) -> None:
        study, _ = declared(recording)
        if study != kind.name:
            raise InputError(f"recorded: {recording} belongs to the notebook {study}.")
        # Every notebook sets a preset, which a recording overrules.
        allowed = "recorded", "preset", "out", "store"
        if others := [key for key, value in given.items() if key not in allowed and value]:
            raise InputError(
                f"recorded: a recording's settings are fixed. Unset {listing(others)}."
            )
        places: Values = {key: given.get(key) for key in ("data", "out", "store")}
        try:
            self.about = json.loads((FOLDER / recording / ABOUT).read_text(encoding="utf-8"))
        except FileNotFoundError:
            raise InputError(f"recorded: run `make record NAMES={recording}` first.") from None
        self.recording, self.study = recording, kind(**self.about["declared"] | places)

    @property
    def is_outdated(self) -> bool:
        """Whether `make record` would now give other figures."""
        is_redesigned = declared(self.recording)[1] != self.about["declared"]
        return is_redesigned or self.study.fingerprint() != self.about["fingerprint"]

    def __getattr__(self, name: str) -> Any:
        """A grid study that is given its counts can draw its design with no image."""
        if hasattr(type(self.study), "manifest") and "manifest" not in vars(self.study):
            [(dataset, facts)] = self.dataset_facts().items()
            vars(self.study)["manifest"] = manifest_of_facts(dataset, facts)
        return getattr(self.study, name)

    @cached_property
    def results(self) -> Any:
        values, kind = dict(self.about["results"]), self.study.results_type
        for name, text_columns in self.about["tables"].items():
            values[name] = tables.read_csv(FOLDER / self.recording / f"{name}.csv", text_columns)
        values["runs"] = values["runs"].assign(trained=False)
        return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})

    def run(self, allow_failures: bool = False) -> Any:
        with self.study.output as out:
            writing.write_results(out, self.results, self.about)
            out.replace_results(finished=True)
        return self.results

    def cost(self) -> None:
        raise InputError("recorded is set, so there is nothing to train or to cost.")

    def dataset_facts(self) -> dict[str, Facts]:
        return self.about["datasets"]

    def about_data(self) -> list[Notes]:
        return about_datasets(self.dataset_facts(), folded=True)

    def about_plan(self) -> Notes:
        return Notes(f"{self.results.title}.", self.about["notes"], "folded")

    def banner(self) -> Notes:
        runs, known = self.results.runs, declarations()["backbones"]
        datasets = [declarations()["datasets"][key] for key in self.about["declared"]["data"]]
        backbones = sorted({name for names in runs.backbone for name in names.split(" + ")})
        is_busy_time = "processor_seconds" in runs and runs.processor_seconds.notna().all()
        timed, clock = ("processor_seconds", "processor") if is_busy_time else ("seconds", "worker")
        notes = [
            *(f"Data: {dataset['about']}" for dataset in datasets),
            *(f"Backbone: {known.get(name, name + '.')}" for name in backbones),
            f"Scale: {self.results.title}; {plural(len(runs), 'training')}.",
            f"Hardware: {listing(list(runs.hardware.dropna().unique()))} in "
            f"{listing(list(runs.precision.dropna().unique()))}, "
            f"{runs[timed].sum() / 60:,.0f} minutes of {clock} time.",
        ]
        if revised := declarations()["recordings"][self.recording].get("revised"):
            notes.append(f"Revised after a result: {revised}")
        if self.is_outdated:
            notes.append(
                f"medlib {medlib.__version__} has another design for this study, or splits or "
                "trains otherwise, so a rerun will not repeat these figures."
            )
        made = f"made by medlib {self.about['medlib']} and finished on {runs.finished.max()[:10]}"
        return Notes(f"A recorded run, {made}.", notes, "boxed")
