"""The pixel cache: a file is decoded once, whichever tables list it, and every worker maps it."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISDIR

import numpy as np
import pandas as pd

from medlib.data.ids import short_hash
from medlib.data.readers.decode import Box, Contents, files_under, shrink
from medlib.data.readers.parallel import decode_files
from medlib.data.readers.volumes import voxel_files
from medlib.data.shards import INDEX, Shard
from medlib.digests import digest_of, settings
from medlib.errors import InputError, listing, plural
from medlib.files import keep_if_sound, sealing
from medlib.recipe import Preprocessing
from medlib.spec import DECODER_VERSION
from medlib.squares import THUMBNAILS, Squares, write_view
from medlib.store import Store


@dataclass(frozen=True)
class Pixels:
    """`path` is the view of its `Squares`, and `index` has a record for each image.

    `problems` say why a source made no image. Where a source is a folder of several scans,
    `inner_paths` has each image's under it. `skipped` lists (source, path under it, why).
    """

    path: Path
    index: np.ndarray
    preprocessing: Preprocessing
    problems: dict[int, str]
    inner_paths: dict[int, str] = field(default_factory=dict)
    skipped: Sequence[tuple[int, str, str]] = ()

    def thumbnails(self) -> Squares:
        """Arrays are square and small, so they serve as their own."""
        own = Squares(self.path, THUMBNAILS)
        return own if own.shape[1] else Squares(self.path)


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
        cuts: Sequence[Box | None] = boxes or [None for _ in paths]
        listed = zip(stamps(paths), cuts, strict=True)
        numbers = np.array([short_hash(ascii(one).encode()) for one in listed], np.uint64)
        with self.store.lock(self._name(numbers)):
            shards, places = self._find(numbers)
            problems = {}
            if missing := np.flatnonzero(places[:, 0] < 0).tolist():
                new = ([part[at] for at in missing] for part in (paths, cuts))
                problems = {
                    missing[at]: why for at, why in self._add(numbers[missing], *new).items()
                }
                shards, places = self._find(numbers)
            pixels = self._gathered(shards, places, problems)
        if not self.tolerant or not len(pixels.index):
            refuse({names[source]: why for source, why in problems.items()})
        return pixels

    def of_arrays(self, identity: object, images: Callable[[], Iterable[np.ndarray]]) -> Pixels:
        """`identity` is JSON data that changes whenever `images` would yield other pixels."""
        shard = Shard(self._folder / digest_of(identity, self._folder.name))
        with self.store.lock(shard.path.name):
            if not shard.is_sound:
                shard.write(
                    Contents({"": [shrink(one, self.preprocessing)]}, {}) for one in images()
                )
            sources = shard.index()["source"]
            return self._gathered([shard], np.column_stack([0 * sources, sources]), {})

    @property
    def _folder(self) -> Path:
        key = digest_of(DECODER_VERSION, settings(self.preprocessing))
        return self.store.folder(f"pixels/{key}")

    def _name(self, *arrays: np.ndarray) -> str:
        return digest_of(
            self._folder.name, [hashlib.sha256(a.tobytes()).hexdigest() for a in arrays]
        )

    def _add(self, numbers: np.ndarray, paths: list, boxes: list) -> dict[int, str]:
        """Decode files into a new shard. Returns why some made no image."""
        self._refuse_without_room(len(paths))
        shard = Shard(self._folder / self._name(numbers))
        # Two tables may lack the same files.
        with self.store.lock(f"{shard.path.name}-shard"):
            problems = shard.write(decode_files(paths, self.preprocessing, boxes), paths)
            # A file may be unreadable for a passing reason, so that is not remembered.
            numbers[list(problems)] = 0
            with sealing(shard.path.with_suffix(".sources")) as partial:
                numbers.tofile(partial)
        return problems

    def _find(self, numbers: np.ndarray) -> tuple[list[Shard], np.ndarray]:
        """Some shards, and (sources, 2): each source's among them, or -1, and its number there."""
        shards: list[Shard] = []
        places = np.full((len(numbers), 2), -1)
        for path in filter(keep_if_sound, sorted(self._folder.glob("*.sources"))):
            held, sources = np.unique(np.fromfile(path, np.uint64), return_index=True)
            at = held.searchsorted(numbers).clip(max=len(held) - 1)
            is_here = (held[at] == numbers) & (places[:, 0] < 0)
            if is_here.any() and Shard(path).is_sound:
                places[is_here, 0], places[is_here, 1] = len(shards), sources[at[is_here]]
                shards.append(Shard(path))
        return shards, places

    def _gathered(
        self, shards: list[Shard], places: np.ndarray, problems: dict[int, str]
    ) -> Pixels:
        """The images of each source in turn."""
        parts = [pd.DataFrame(columns=["source", "shard", "row"], dtype=int)]
        inner_paths: dict[tuple, str] = {}
        skipped: list[tuple[int, str, str]] = []
        indices = [shard.index() for shard in shards]
        for number, (shard, index) in enumerate(zip(shards, indices, strict=True)):
            sources = np.flatnonzero(places[:, 0] == number)
            wanted = pd.DataFrame({"source": sources, "own": places[sources, 1]})
            held = pd.DataFrame({"own": index["source"], "shard": number, "row": range(len(index))})
            parts.append(wanted.merge(held).drop(columns="own"))
            scans, files = shard.notes()
            inner_paths |= {(number, row): path for row, path in scans}
            left_out = wanted.merge(pd.DataFrame(files, columns=["own", "path", "why"]))
            skipped += left_out[["source", "path", "why"]].itertuples(index=False, name=None)
        images = pd.concat(parts).sort_values(["source", "row"])
        rows, records = images[["shard", "row"]].to_numpy(), np.empty(len(images), INDEX)
        for number, index in enumerate(indices):
            records[rows[:, 0] == number] = index[rows[rows[:, 0] == number, 1]]
        records["source"] = images.source
        names = [shard.path.stem for shard in shards]
        view = self._folder / f"{self._name(np.array(names), rows, records)}.view"
        if not keep_if_sound(view):
            write_view(view, names, rows, records["channels"].max(initial=1))
        found = enumerate(map(inner_paths.get, map(tuple, rows.tolist())) if inner_paths else ())
        named = {position: path for position, path in found if path}
        return Pixels(view, records, self.preprocessing, problems, named, skipped)

    def _refuse_without_room(self, files: int) -> None:
        least, free = files * self.preprocessing.image_size**2, shutil.disk_usage(self._folder).free
        if least > free:
            raise InputError(
                f"store: the images need {least / 1e6:,.0f} MB or more, and {self.store.root} has "
                f"{free / 1e6:,.0f} MB free. Run `medlib store --prune`, or choose another store."
            )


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
        except OSError, ValueError:
            found.append(str(path))
            continue
        inside = stamps(files_under(path)) if S_ISDIR(stat.st_mode) else 0
        if str(path).lower().endswith((".mhd", ".nhdr")) and os.access(path, os.R_OK):
            inside = stamps(voxel_files(Path(path)))
        found.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, inside))
    return found
