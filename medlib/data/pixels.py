"""The pixel cache: a dataset is decoded once into one array, which every worker maps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
from numpy.lib.format import open_memmap
from PIL import Image

from medlib.data.decode import DECODER_VERSION, read_image, shrink
from medlib.errors import InputError, listing, plural
from medlib.spec import Preprocessing, digest_of
from medlib.store import Store, publishing

Shrunk = tuple[np.ndarray, bytes]


@dataclass(frozen=True)
class Pixels:
    """`path` holds uint8 (images, side, side, 1 or 3). `digests` is uint64 (images, 2)."""

    path: Path
    digests: np.ndarray


@dataclass(frozen=True)
class PixelCache:
    store: Store
    preprocessing: Preprocessing

    def of_files(self, paths: Sequence[Path], origins: Sequence[str] | None = None) -> Pixels:
        """`origins` say where each file was named, for the message that lists the bad ones."""
        _refuse_missing(paths, origins)
        return self._cached(
            stamps(paths), len(paths), lambda: decode_files(paths, self.preprocessing, origins)
        )

    def of_arrays(
        self, identity: object, count: int, images: Callable[[], Iterable[np.ndarray]]
    ) -> Pixels:
        """`identity` is JSON data that changes whenever `images` would yield other pixels."""
        return self._cached(
            identity, count, lambda: (shrink(image, self.preprocessing) for image in images())
        )

    def _cached(
        self, identity: object, count: int, decode: Callable[[], Iterable[Shrunk]]
    ) -> Pixels:
        size, fit = self.preprocessing.image_size, self.preprocessing.fit
        key = digest_of(DECODER_VERSION, identity, size, fit)
        path = self.store.folder("pixels") / f"{key}.npy"
        digest_path = path.with_suffix(".digests")
        with self.store.lock(key):
            if not (path.exists() and digest_path.exists()):
                with publishing(path) as partial:
                    digests = _write(partial, decode(), count, size)
                with publishing(digest_path) as partial:
                    partial.write_bytes(digests)
        return Pixels(path, np.fromfile(digest_path, "<u8").reshape(count, 2))


def decode_files(
    paths: Sequence[Path], preprocessing: Preprocessing, origins: Sequence[str] | None = None
) -> Iterator[Shrunk]:
    """Yields each readable image, and then raises one error that lists the others."""
    _refuse_missing(paths, origins)
    unreadable: dict[int, str] = {}

    def decode(index: int) -> Shrunk | None:
        try:
            return shrink(read_image(paths[index]), preprocessing)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            unreadable[index] = f"{(origins or paths)[index]} ({cause})"
            return None

    # Pillow releases the interpreter lock, so threads use every core.
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        for start in range(0, len(paths), 1024):
            yield from filter(None, threads.map(decode, range(len(paths))[start:][:1024]))
    _refuse([unreadable[index] for index in sorted(unreadable)], "could not be read")


def stamps(paths: Iterable[Path]) -> list[tuple]:
    """What tells that files have changed. Copying tools preserve mtime, but not ctime."""
    stats = ((path, path.stat()) for path in paths)
    return [(str(path.absolute()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]


def _write(path: Path, images: Iterable[Shrunk], count: int, size: int) -> bytes:
    """Store one channel until a colour image turns up. Returns the digests, end to end."""
    array = open_memmap(path, "w+", np.uint8, (count, size, size, 1)).view(np.ndarray)
    digests = []
    for index, (image, digest) in enumerate(images):
        if image.shape[-1] > array.shape[-1]:
            grey = array[:index].copy()
            del array
            array = open_memmap(path, "w+", np.uint8, (count, size, size, 3)).view(np.ndarray)
            array[:index] = grey
        array[index] = image
        digests.append(digest)
    return b"".join(digests)


def _refuse_missing(paths: Sequence[Path], origins: Sequence[str] | None) -> None:
    names = zip(origins or paths, paths, strict=True)
    _refuse([str(name) for name, path in names if not path.is_file()], "not found")


def _refuse(problems: list[str], what: str) -> None:
    if problems:
        lines = listing(problems, 20, "\n  ")
        raise InputError(f"{plural(len(problems), 'image')} {what}:\n  {lines}")
