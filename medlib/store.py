"""Finished runs and caches on disk, one file a key, safe to share and to interrupt."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from medlib.errors import InputError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    """How a training went. `history` has the loss and validation score of each epoch."""

    history: list[dict[str, float | None]]
    kept_epoch: int
    seconds: float
    trainable_params: int
    provenance: dict[str, str]

    @property
    def validation_score(self) -> float | None:
        return self.history[self.kept_epoch - 1]["validation_score"]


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

    def model_folder(self, key: str) -> Path:
        return self.folder("models") / key

    def save(self, key: str, logits: np.ndarray, record: Record) -> None:
        """Publish a run's test logits (images, classes). The caller holds the key's lock."""
        # Half precision can tie two logits, so the prediction is taken first.
        arrays = {
            "predicted": logits.argmax(axis=1).astype(np.int16),
            "logits": logits.clip(-6e4, 6e4).astype(np.float16),
        }
        header = {"format_version": str(FORMAT_VERSION), "record": json.dumps(asdict(record))}
        with publishing(self._path(key)) as partial:
            save_file(arrays, partial, header)

    def record(self, key: str) -> Record | None:
        """None when the run is not stored, or its file was damaged and has to be made again."""
        try:
            with safe_open(self._path(key), "numpy") as file:
                header = file.metadata()
        except (FileNotFoundError, SafetensorError):
            return None
        if int(header["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{self._path(key)} was written by a newer medlib. Upgrade medlib.")
        return Record(**json.loads(header["record"]))

    def predicted(self, key: str) -> np.ndarray:
        """The predicted class of each of the run's test rows, in manifest order."""
        with safe_open(self._path(key), "numpy") as file:
            return file.get_tensor("predicted")

    def _path(self, key: str) -> Path:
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
