"""Files that are never seen half written, and caches that are checked before they are read."""

import errno
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError

from medlib.errors import DiskError, notify

# Reading a larger cache through at every start would take minutes, so its date vouches for it.
MOST_BYTES_REREAD = 2**30
UNWRITABLE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}
UNWRITABLE |= {errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG}


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a path to write, then rename it to `path`, so no reader sees half a file."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        partial.chmod(usual_mode)  # safetensors would let only its owner read it
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in UNWRITABLE:
            raise
        cause = getattr(error, "strerror", error)
        raise DiskError(f"Nothing more can be written to {path.parent} ({cause})") from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def sealing(path: Path) -> Iterator[Path]:
    """Publish a cache, with the checksum that `is_sound` will hold it to."""
    with publishing(path) as partial:
        yield partial
        with publishing(_seal(path)) as seal:
            seal.write_text(f"{checksum(partial)} {_stamp(partial)}")


def is_sound(path: Path) -> bool:
    """Whether a cache is there, and as it was sealed."""
    try:
        sealed_sum, _, sealed_stamp = _seal(path).read_text("ascii", "replace").partition(" ")
        stamp, size = _stamp(path), path.stat().st_size
    except FileNotFoundError:
        return False
    if size > MOST_BYTES_REREAD and stamp == sealed_stamp:
        return True
    return _checksum_as_of(path, stamp) == sealed_sum


def keep_if_sound(*paths: Path) -> bool:
    """Whether all these parts of a cache are sound. A damaged one is removed, under its lock."""
    for path in paths:
        if path.exists() and _seal(path).exists() and not is_sound(path):
            notify(f"{path.parent.name}/{path.name} in the store is damaged, so it is made again.")
            unseal(path)
    return all(map(is_sound, paths))


def unseal(path: Path) -> None:
    """Remove a cache."""
    path.unlink(missing_ok=True)
    _seal(path).unlink(missing_ok=True)


def checksum(path: Path) -> str:
    """Against accidents, not forgery."""
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
        return f"{file.tell()}:{total:08x}"


@lru_cache(maxsize=4096)
def _checksum_as_of(path: Path, stamp: str) -> str:
    return checksum(path)


def _stamp(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size}:{stat.st_mtime_ns}"


def _seal(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")
