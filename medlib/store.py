"""Finished runs and caches on disk, one file a key, safe to share and to interrupt."""

import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from medlib.errors import InputError, notify
from medlib.files import publishing, unseal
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
    processor_seconds: float | None = None

    @property
    def validation_score(self) -> float | None:
        return self.history[self.kept_epoch - 1]["validation_score"]

    @property
    def filled_cells(self) -> list[dict]:
        """The class × domain cells that the model calls without a label of them."""
        return [cell for cell in self.diagnostics.get("cells", ()) if cell["step"] != "unfilled"]


def best_on_validation(candidates: Candidates, records: dict[str, Record]) -> Run | None:
    """Among those that finished; in a tie, the first, which has the lowest learning rate."""
    finished = [run for run in candidates if run.key in records]
    return max(finished, key=lambda run: records[run.key].validation_score or 0, default=None)


@dataclass(frozen=True)
class Store:
    root: Path
    _checked: dict[tuple, Record | None] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in "runs", "locks":
            if not os.access(self.folder(name), os.W_OK):
                raise InputError(f"store: cannot write to {self.root}. Choose another store.")

    def folder(self, name: str) -> Path:
        path = self.root / name
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"store: cannot write to {self.root} ({error.strerror}).") from None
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
        text = json.dumps(asdict(record))
        header = {"format_version": str(FORMAT_VERSION), "record": text}
        with publishing(self.path(key)) as partial:
            save_file(arrays, partial, header | {"checksum": _checksum(arrays, text)})
        unseal(self.checkpoint(key))

    def record(self, key: str) -> Record | None:
        """None when the run is not stored, or its file was damaged and has to be made again."""
        try:
            stat = self.path(key).stat()
        except FileNotFoundError:
            return None
        version = key, stat.st_ino, stat.st_size, stat.st_mtime_ns
        if version not in self._checked:
            self._checked[version] = self._read_record(key)
        return self._checked[version]

    def _read_record(self, key: str) -> Record | None:
        try:
            with safe_open(self.path(key), "numpy") as file:
                header = file.metadata()
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            is_newer = int(header["format_version"]) > FORMAT_VERSION
            found = _checksum(arrays, header["record"])
            # A run of medlib 0.2 has no checksum.
            if not is_newer and header.get("checksum", found) == found:
                return Record(**json.loads(header["record"]))
        except SafetensorError, KeyError, TypeError, ValueError:
            is_newer = False
        if is_newer:
            raise InputError(f"{self.path(key)} was written by a newer medlib. Upgrade medlib.")
        notify(f"The run {key} in the store is damaged, so it is trained again.")
        return None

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


def _checksum(arrays: dict[str, np.ndarray], record: str) -> str:
    total = zlib.crc32(record.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return str(total)
