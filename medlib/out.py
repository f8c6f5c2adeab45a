"""A study's output folder. New files gather in a hidden draft, and then move in together."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from medlib.errors import InputError, RunError, listing, notify
from medlib.files import checksum
from medlib.ledger import ABOUT, BLEND_FILES, LEDGER, LOCK, Ledger, model_files

DRAFT, UNFINISHED = ".medlib-draft", "unfinished"


class Out(contextlib.AbstractContextManager):
    """Inside `with`, the folder is this study's alone, and files are written to `draft`.

    Blocks may nest. Where the folder has earlier results, nothing moves until the outermost ends.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.draft, self._ready = folder, folder / DRAFT, folder / ".medlib-next.json"
        self._lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
        self._depth, self.had_results = 0, False
        # The start of the names that the draft supersedes, if it does.
        self._replaces: str | None = None
        self._published: set[str] = set()

    def __enter__(self) -> Self:
        if not self._depth:
            self._claim()
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None and (self._depth == 1 or not self.had_results):
                self._publish()
        except OSError as failure:
            error = failure
        finally:
            self._depth -= 1
            if error or self._depth <= 0:
                self.abandon()
        if isinstance(error, OSError):
            whole = " Its earlier results are unchanged." if self.had_results else ""
            raise RunError(f"{error}. {self.folder} could not be written.{whole}") from error

    def abandon(self) -> None:
        """Let the folder go, and with it whatever has not been published."""
        if self._lock.is_locked and not self._ready.exists():
            shutil.rmtree(self.draft, ignore_errors=True)
        self._depth = 0
        self._lock.release(force=True)

    def reserve(self, names: Iterable[str]) -> None:
        """Refuse if writing these would replace a file that medlib did not write."""
        ledger = Ledger.of(self.folder)
        _refuse_others("out", self.folder, names, lambda name: ledger.owns(self.folder, name))

    def would_remove(self, path: Path) -> bool:
        """Whether this file is among the earlier results."""
        results = Ledger.of(self.folder).results
        return any((self.folder / name).resolve() == path.resolve() for name in results)

    def replace_results(self, finished: bool) -> None:
        """The draft has a whole study. An unfinished one is set beside earlier results."""
        self._replaces = "" if finished or not self.had_results else f"{UNFINISHED}/"

    def _claim(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"out: another study is using {self.folder}. Wait for it, or choose another out."
            ) from None
        except OSError as error:
            raise InputError(f"out: cannot write to {self.folder} ({error.strerror}).") from None
        if self._ready.exists():
            self._move_in()
        shutil.rmtree(self.draft, ignore_errors=True)
        self.draft.mkdir()
        self.had_results = ABOUT in Ledger.of(self.folder).results
        self._replaces, self._published = None, set()

    def _publish(self) -> None:
        if self._replaces:
            notify(f"The earlier results stay. These are in {self.folder / UNFINISHED}.")
            names = [path.name for path in self.draft.iterdir()]
            (self.draft / UNFINISHED).mkdir()
            for name in names:
                (self.draft / name).rename(self.draft / UNFINISHED / name)
        new = {name: _flushed(self.draft / name) for name in _files_under(self.draft)}
        self.reserve(new)
        self._published |= new.keys()
        ledger = Ledger.of(self.folder)
        kept = {
            name: known
            for name, known in ledger.results.items()
            if self._replaces is None
            or name in self._published
            or not name.startswith(self._replaces)
        }
        saved = {name: known for name, known in ledger.saved.items() if name not in new}
        # From here on no room is needed, and the next study finishes what an interruption leaves.
        ledger.write(self.folder / LEDGER)
        Ledger(kept | new, saved).write(self._ready)
        self._move_in()

    def _move_in(self) -> None:
        before, after = Ledger.of(self.folder), Ledger.read(self._ready)
        for name in before.results.keys() - after.results.keys() - after.saved.keys():
            if before.owns(self.folder, name):
                _remove(self.folder / name)
        _move(self.draft, self.folder)
        self._ready.replace(self.folder / LEDGER)


def save_model_in(folder: Path, write: Callable[[Path], None]) -> None:
    """`write` fills a draft, which then replaces nothing but an earlier model of medlib's."""
    earlier = model_files(folder)
    _refuse_others("save", folder, BLEND_FILES, earlier.__contains__)
    draft = folder / f"{DRAFT}-{os.getpid()}"
    try:
        draft.mkdir(parents=True, exist_ok=True)
        write(draft)
        outdated = set(earlier) - set(_files_under(draft))
        _move(draft, folder)
        for name in outdated:
            _remove(folder / name)
    except OSError as error:
        raise RunError(f"The model could not be saved in {folder} ({error}).") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _refuse_others(
    subject: str, folder: Path, names: Iterable[str], is_ours: Callable[[str], bool]
) -> None:
    blocking = set()
    for name in names:
        if os.path.lexists(folder / name) and not is_ours(name):
            blocking.add(name)
        for parent in Path(name).parents[:-1]:
            if (folder / parent).is_file() or (folder / parent).is_symlink():
                blocking.add(parent.as_posix())
    if blocking:
        raise InputError(
            f"{subject}: {folder} holds {listing(sorted(blocking))}, which medlib did not write "
            "for a study here, or which has changed since. "
            "Move that away, or choose another folder."
        )


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _flushed(path: Path) -> str:
    """Its checksum. A full disk may show only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return checksum(path)


def _remove(path: Path) -> None:
    """And the folders that this leaves empty."""
    path.unlink()
    with contextlib.suppress(OSError):
        os.removedirs(path.parent)


def _move(draft: Path, folder: Path) -> None:
    for name in _files_under(draft):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
