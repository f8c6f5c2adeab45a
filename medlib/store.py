"""Finished runs and caches on disk, one file a key, safe to share and to interrupt."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from medlib.errors import InputError
from medlib.spec import Candidates, Run

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    """How a training went. `history` has the loss and validation score of each epoch."""

    history: list[dict[str, float | None]]
    kept_epoch: int
    seconds: float
    sizes: dict[str, int]
    provenance: dict[str, str]
    diagnostics: dict[str, list] = field(default_factory=dict)

    @property
    def validation_score(self) -> float | None:
        return self.history[self.kept_epoch - 1]["validation_score"]


def best_on_validation(candidates: Candidates, records: dict[str, Record]) -> Run | None:
    """Among those that finished; in a tie, the first, which has the lowest learning rate."""
    finished = [run for run in candidates if run.key in records]
    return max(finished, key=lambda run: records[run.key].validation_score or 0, default=None)


@dataclass(frozen=True)
class Store:
    root: Path

    def __post_init__(self) -> None:
        try:
            self.folder("runs")
        except OSError as error:
            raise InputError(f"store: cannot write to {self.root} ({error.strerror}).") from None

    def folder(self, name: str) -> Path:
        path = self.root / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def lock(self, key: str) -> BaseFileLock:
        """Held while `key` is made. The system frees it when its holder dies."""
        return FileLock(self.folder("locks") / key)

    def weights(self, key: str) -> Path:
        """What a run learned, where it was asked to keep that."""
        return self.root / "weights" / f"{key}.safetensors"

    def checkpoint(self, key: str) -> Path:
        return self.root / "checkpoints" / f"{key}.safetensors"

    def save(self, key: str, logits: dict[str, np.ndarray], record: Record) -> None:
        """Publish a run's logits (images, classes) for each split. The caller holds its lock."""
        arrays = {}
        for split, values in logits.items():
            arrays[f"{split}_logits"] = values.clip(-6e4, 6e4).astype(np.float16)
            arrays[f"{split}_predicted"] = values.argmax(axis=1).astype(np.int16)
        header = {"format_version": str(FORMAT_VERSION), "record": json.dumps(asdict(record))}
        with publishing(self.path(key)) as partial:
            save_file(arrays, partial, header)
        self.checkpoint(key).unlink(missing_ok=True)

    def record(self, key: str) -> Record | None:
        """None when the run is not stored, or its file was damaged and has to be made again."""
        try:
            with safe_open(self.path(key), "numpy") as file:
                header = file.metadata()
        except (FileNotFoundError, SafetensorError):
            return None
        if int(header["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{self.path(key)} was written by a newer medlib. Upgrade medlib.")
        return Record(**json.loads(header["record"]))

    def finished(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self.path(key).exists() and self.record(key)]

    def predicted(self, key: str, split: str = "test") -> np.ndarray:
        """The predicted class of each of the run's rows, in manifest order."""
        with safe_open(self.path(key), "numpy") as file:
            return file.get_tensor(f"{split}_predicted")

    def logits(self, key: str, split: str = "test") -> np.ndarray:
        with safe_open(self.path(key), "numpy") as file:
            logits = file.get_tensor(f"{split}_logits").astype(float)
        # Half precision can tie two logits, and the prediction was taken before rounding.
        logits[np.arange(len(logits)), self.predicted(key, split)] += 1e-9
        return logits

    def path(self, key: str) -> Path:
        return self.root / "runs" / key[:2] / f"{key}.safetensors"


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a path to write, then rename it to `path`, so no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
