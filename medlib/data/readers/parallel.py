"""Decode many files on every core, ahead of whoever reads them."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, islice, zip_longest
from multiprocessing import current_process

import joblib
import psutil
from joblib.externals.loky import ProcessPoolExecutor

from medlib.data.readers.decode import Box, Contents, decode
from medlib.data.readers.volumes import Unreadable
from medlib.recipe import Preprocessing

type Decoded = Contents | Unreadable

# A small file is mostly Python's work, which threads cannot share. This many repay a process.
FILES_A_PROCESS = 1000
MOST_FILES_A_TASK, BYTES_AHEAD = 32, 2**26


def decode_files(
    paths: Sequence[str], preprocessing: Preprocessing, boxes: Sequence[Box] | None = None
) -> Iterator[Decoded]:
    """Each file's images in turn, or why it has none. The work starts at once."""
    cores = joblib.cpu_count()
    size = max(1, min(len(paths) // (16 * cores), MOST_FILES_A_TASK))
    ahead = max(2 * cores, BYTES_AHEAD // (3 * size * preprocessing.image_size**2))
    tasks = batched(zip_longest(paths, boxes or ()), size, strict=False)
    # A worker of `multiprocessing.Pool` may start no process.
    processes = 0 if current_process().daemon else min(cores, len(paths) // FILES_A_PROCESS)

    def results() -> Iterator:
        pool = _processes(processes) if processes > 1 else ThreadPoolExecutor(cores)
        futures = (pool.submit(_attempts, task, preprocessing) for task in tasks)
        waiting = deque(islice(futures, ahead))
        try:
            yield None
            while waiting:
                yield from waiting.popleft().result()
                waiting.extend(islice(futures, 1))
        finally:
            for future in waiting:
                future.cancel()
            pool.shutdown()

    next(started := results())
    return started


def _processes(count: int) -> Executor:
    """Unlike Python's own, loky's do not run the user's script again."""
    # Nor may a user's `random.py` in the working folder shadow the real one. loky's helper
    # processes take no environment but ours, and all have started once a task is submitted.
    before, os.environ["PYTHONSAFEPATH"] = os.environ.get("PYTHONSAFEPATH", ""), "1"
    try:
        pool = ProcessPoolExecutor(count, initializer=_end_with, initargs=(os.getpid(),))
        pool.submit(int)
    finally:
        os.environ["PYTHONSAFEPATH"] = before
    return pool


def _end_with(parent: int) -> None:
    """Even if it is killed. Ctrl-C is the parent's to handle."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(parent).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _attempts(files: Sequence[tuple[str, Box | None]], preprocessing: Preprocessing) -> list:
    found: list[Decoded] = []
    for path, box in files:
        try:
            found.append(decode(path, preprocessing, box))
        except Unreadable as error:
            found.append(error.with_traceback(None))
    return found
