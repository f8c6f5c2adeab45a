"""The pixel cache: a dataset is decoded once into one array, which every worker maps."""

import contextlib
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISDIR
from typing import IO

import joblib
import numpy as np
from numpy.lib.format import write_array_header_1_0

from medlib.data.readers.decode import Box, Contents, decode, files_under, shrink
from medlib.data.readers.volumes import VIEWS, Unreadable
from medlib.errors import InputError, listing, plural
from medlib.files import keep_if_sound, sealing, unseal
from medlib.spec import DECODER_VERSION, Preprocessing, digest_of, settings
from medlib.store import Store

# `source` counts the files or arrays given, of which a volume makes several images.
INDEX = np.dtype(
    [
        ("source", "<i8"),
        ("digest", "<u8", 2),
        ("view", "i1"),
        ("volume", "<u8"),
        ("patient", "<u8"),
        ("study", "<u8"),
    ]
)
RECORD = struct.Struct("<q16sbQQQ")
VIEW_NAMES = ("", *VIEWS)
Decoded = Contents | Unreadable


@dataclass(frozen=True)
class Pixels:
    """`path` holds uint8 (images, side, side, 1 or 3), and `index` has a record for each image.

    `problems` say why a source made no image. Where a source is a folder of several scans,
    `inner_paths` has each image's under it. `skipped` lists (source, path under it, why).
    """

    path: Path
    index: np.ndarray
    preprocessing: Preprocessing
    problems: dict[int, str]
    inner_paths: dict[int, str] = field(default_factory=dict)
    skipped: Sequence[tuple[int, str, str]] = ()

    def thumbnails(self) -> np.ndarray:
        """Arrays are square and small, so they serve as their own."""
        own = np.load(self.path.with_suffix(".thumbnails"), mmap_mode="r")
        return own if len(own) else np.load(self.path, mmap_mode="r")


@dataclass(frozen=True)
class PixelCache:
    """Only an audit is `tolerant`, and goes on without the files that it cannot read."""

    store: Store
    preprocessing: Preprocessing
    tolerant: bool = False

    def of_files(
        self, paths: Sequence[str], names: Sequence[str], boxes: Sequence[Box] | None = None
    ) -> Pixels:
        """`names` say where each file was listed, for the message that lists the bad ones."""
        pixels = self._cached(
            (stamps(paths), boxes), lambda: decode_files(paths, self.preprocessing, boxes), paths
        )
        if not self.tolerant or not len(pixels.index):
            refuse({names[source]: why for source, why in pixels.problems.items()})
        return pixels

    def of_arrays(self, identity: object, images: Callable[[], Iterable[np.ndarray]]) -> Pixels:
        """`identity` is JSON data that changes whenever `images` would yield other pixels."""

        def sources() -> Iterator[Contents]:
            return (Contents({"": [shrink(image, self.preprocessing)]}, {}) for image in images())

        return self._cached(identity, sources)

    def _cached(
        self, identity: object, sources: Callable[[], Iterable[Decoded]], paths: Sequence[str] = ()
    ) -> Pixels:
        key = digest_of(DECODER_VERSION, identity, settings(self.preprocessing))
        path = self.store.folder("pixels") / f"{key}.npy"
        index, notes = path.with_suffix(".index"), path.with_suffix(".json")
        with self.store.lock(key):
            if not keep_if_sound(path, path.with_suffix(".thumbnails"), index, notes):
                found = _write(path, sources(), paths)
                with sealing(notes) as partial:
                    partial.write_text(json.dumps(found), encoding="utf-8")
            problems, inner_paths, skipped = json.loads(notes.read_text(encoding="utf-8"))
            if problems:
                # A file may have been unreadable for a passing reason, so this is not reused.
                unseal(notes)
            records = np.fromfile(index, INDEX)
        return Pixels(path, records, self.preprocessing, dict(problems), dict(inner_paths), skipped)


def decode_files(
    paths: Sequence[str], preprocessing: Preprocessing, boxes: Sequence[Box] | None = None
) -> Iterator[Decoded]:
    """Each file's images in turn, or why it has none."""

    def attempt(index: int) -> Decoded:
        try:
            return decode(paths[index], preprocessing, boxes[index] if boxes else None)
        except Unreadable as error:
            return error.with_traceback(None)

    # The decoders release the interpreter lock, so threads use every core.
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        for start in range(0, len(paths), 512):
            yield from threads.map(attempt, range(len(paths))[start:][:512])


def refuse(problems: dict[str, str]) -> None:
    """Raise one error for all the files that could not be read, if there are any."""
    if problems:
        lines = listing([f"{name} ({why})" for name, why in problems.items()], 200, "\n  ")
        rest = "\n`medlib audit --json` lists them all." if len(problems) > 200 else ""
        raise InputError(f"{plural(len(problems), 'image')} could not be read:\n  {lines}{rest}")


def stamps(paths: Iterable[str | Path]) -> list:
    """What tells that files have changed. Copying tools preserve mtime, but not ctime."""
    found: list = []
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116
        except (OSError, ValueError):
            found.append(str(path))
            continue
        inside = stamps(files_under(path)) if S_ISDIR(stat.st_mode) else 0
        found.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, inside))
    return found


def _write(path: Path, sources: Iterable[Decoded], paths: Sequence[str]) -> tuple[list, list, list]:
    """Stream images, thumbnails and index to disk. Returns the last three fields of `Pixels`."""
    problems, inner_paths, skipped = [], [], []
    with (
        _appending(path) as images,
        _appending(path.with_suffix(".thumbnails")) as thumbnails,
        sealing(path.with_suffix(".index")) as partial,
        partial.open("wb") as index,
    ):
        for source, decoded in enumerate(sources):
            if isinstance(decoded, Unreadable):
                problems.append((source, str(decoded)))
                continue
            for file, why in decoded.skipped.items():
                skipped.append((source, os.path.relpath(file, paths[source]), why))
            for name, image in ((n, i) for n, scan in decoded.scans.items() for i in scan):
                if len(decoded.scans) > 1:
                    inner_paths.append((images.count, os.path.relpath(name, paths[source])))
                images.append(image.image)
                if image.thumbnail is not None:
                    thumbnails.append(image.thumbnail[..., None])
                view = VIEW_NAMES.index(image.view)
                index.write(
                    RECORD.pack(
                        source, image.digest, view, image.volume, image.patient, image.study
                    )
                )
    return problems, inner_paths, skipped


class _ImageFile:
    """An npy file of unknown length. It has one channel until a colour image turns up."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.count, self.shape = file, 0, (0, 0, 1)
        self.write_header()
        self.start = file.tell()

    def append(self, image: np.ndarray) -> None:
        if image.shape[2] > self.shape[2]:
            self._to_colour(image.shape[0] * image.shape[1])
        self.shape = image.shape[0], image.shape[1], max(image.shape[2], self.shape[2])
        self.file.write((image if image.shape == self.shape else image.repeat(3, 2)).tobytes())
        self.count += 1

    def write_header(self) -> None:
        """NumPy pads a header to 128 bytes, which holds any shape of ours."""
        self.file.seek(0)
        about = {"descr": "|u1", "fortran_order": False, "shape": (self.count, *self.shape)}
        write_array_header_1_0(self.file, about)

    def _to_colour(self, size: int) -> None:
        # From the end, so that nothing is overwritten before it is read.
        for index in reversed(range(self.count)):
            self.file.seek(self.start + index * size)
            grey = np.frombuffer(self.file.read(size), np.uint8)
            self.file.seek(self.start + 3 * index * size)
            self.file.write(grey.repeat(3).tobytes())
        self.file.seek(0, os.SEEK_END)


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[_ImageFile]:
    with sealing(path) as partial, partial.open("wb+") as file:
        images = _ImageFile(file)
        yield images
        images.write_header()
