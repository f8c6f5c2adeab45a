"""The book's recorded runs: how each is declared, and its tables and facts as they were saved."""

import json
import tomllib
from dataclasses import dataclass, fields
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, TypeVar

import pandas as pd

import medlib
from medlib.errors import InputError, listing, plural, suggest
from medlib.ledger import ABOUT
from medlib.report import tables
from medlib.report.results import Notes, Results

FOLDER = Path(str(files("medlib.recorded")))
Found = TypeVar("Found", bound=Results)


@cache
def declarations() -> dict[str, Any]:
    return tomllib.loads((FOLDER / "recordings.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Recording:
    name: str

    def __post_init__(self) -> None:
        if self.name not in (known := declarations()["recordings"]):
            raise InputError(f"recorded: there is no {self.name!r}. {suggest(self.name, known)}")

    @classmethod
    def asked_for(cls, study: str, given: dict[str, Any]) -> Self | None:
        """The parameter `recorded` is true for the study's own recording, or names another."""
        if (name := str(given.get("recorded", False))).lower() in ("false", "no", "0"):
            return None
        recording = cls(study if name.lower() in ("true", "yes", "1") else name)
        if recording.study != study:
            raise InputError(f"recorded: {name} belongs to the notebook {recording.study}.")
        allowed = "recorded", "preset", "out", "store"
        if others := [key for key, value in given.items() if key not in allowed and value]:
            raise InputError(
                f"recorded: a recording's settings are fixed. Unset {listing(others)}."
            )
        return recording

    @property
    def study(self) -> str:
        """A recording is named for its study, with anything else after a hyphen."""
        return self.name.partition("-")[0]

    @property
    def parameters(self) -> dict[str, Any]:
        """`data` lists keys of the declared datasets."""
        return {"preset": "laptop"} | declarations()["recordings"][self.name]

    @property
    def folder(self) -> Path:
        return FOLDER / self.name

    @cached_property
    def about(self) -> dict[str, Any]:
        try:
            return json.loads((self.folder / ABOUT).read_text(encoding="utf-8"))
        except FileNotFoundError:
            raise InputError(
                f"recorded: {self.name} has not been recorded. {self.advice}"
            ) from None

    @property
    def advice(self) -> str:
        return f"Run `make record NAMES={self.name}`."

    def results(self, kind: type[Found]) -> Found:
        values = dict(self.about["results"])
        for name, text_columns in self.about["tables"].items():
            values[name] = tables.read_csv(self.folder / f"{name}.csv", text_columns)
        values["runs"] = values["runs"].assign(trained=False)
        return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})

    def banner(self, runs: pd.DataFrame, fingerprint: str) -> Notes:
        """`fingerprint` is that of the same study today."""
        datasets = [declarations()["datasets"][key] for key in self.parameters["data"]]
        backbones = sorted({name for names in runs.backbone for name in names.split(" + ")})
        known = declarations()["backbones"]
        notes = [
            *(f"Data: {dataset['about']}" for dataset in datasets),
            *(f"Backbone: {known.get(name, name + '.')}" for name in backbones),
            f"Scale: {self.about['results']['title']}; {plural(len(runs), 'training')}.",
            f"Hardware: {listing(list(runs.hardware.dropna().unique()))} in "
            f"{listing(list(runs.precision.dropna().unique()))}, "
            f"{runs.seconds.sum() / 60:,.0f} minutes of worker time.",
        ]
        if fingerprint != self.about["fingerprint"]:
            notes.append(
                f"This is medlib {medlib.__version__}, which splits, trains or computes intervals "
                "otherwise, so a rerun will not repeat these figures."
            )
        made = f"made by medlib {self.about['medlib']} and finished on {runs.finished.max()[:10]}"
        return Notes(f"A recorded run, {made}.", notes)
