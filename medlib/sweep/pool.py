"""Worker processes, seen from the process that plans: where they run and how they are asked."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from typing import IO, Any

import joblib
import psutil

from medlib.errors import InputError, RunError
from medlib.spec import Job

WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # By default glibc hands large tensors back to the system, and faults them in at every step.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
IDLE_WORKER_BYTES = 1.2e9


class Worker:
    """One process on one device. It starts when first asked, and again after it has died."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._process: subprocess.Popen | None = None
        self._closed = False
        self._guard = threading.Lock()

    def ask(self, task: str, job: Job, advance: Callable[[int], None] = lambda images: None) -> Any:
        """Returns the task's result, or raises `RunError`."""
        requests, answers = self._pipes()
        try:
            pickle.dump((task, job), requests)
            requests.flush()
            while (answer := pickle.load(answers))[0] == "progress":
                advance(answer[1])
        except (EOFError, OSError, pickle.UnpicklingError):
            raise RunError(self._stop()) from None
        if answer[0] == "failed":
            # A failure can leave a GPU unusable for its process.
            if self.device != "cpu":
                self._stop()
            raise RunError(answer[1])
        return answer[1]

    def interrupt(self) -> None:
        """Make `ask` fail now and from now on. Any thread may call it."""
        with self._guard:
            self._closed = True
            if process := self._process:
                process.kill()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._process:
            self._stop()

    def _pipes(self) -> tuple[IO[bytes], IO[bytes]]:
        with self._guard:
            if self._closed:
                raise RunError("interrupted")
            if self._process is None:
                self._log = tempfile.TemporaryFile()  # noqa: SIM115
                # -P keeps a user's own `random.py` or `torch/` from shadowing the real one.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "medlib.sweep.worker", self.device],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env=os.environ | WORKER_ENVIRONMENT,
                )
            assert self._process.stdin and self._process.stdout
            return self._process.stdin, self._process.stdout

    def _stop(self) -> str:
        """End the process, and say how it ended."""
        process, self._process = self._process, None
        assert process
        process.kill()
        with contextlib.suppress(BrokenPipeError), process:
            process.wait()
        with self._log as log:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
        if process.returncode == -9:
            last_words = ["If memory ran out, lower workers or batch_size."]
        return " ".join([f"died: its worker ended with status {process.returncode}.", *last_words])


def worker_devices(device: str, workers: int | None, step_bytes: float = 0) -> list[str]:
    """A device for each worker: by default one a GPU, or one a core as far as memory allows."""
    gpus = [f"cuda:{index}" for index in range(0 if device == "cpu" else _gpu_count())]
    if device not in ("auto", "cuda"):
        gpus = [gpu for gpu in gpus if gpu == device]
    if gpus:
        return [gpus[index % len(gpus)] for index in range(workers or len(gpus))]
    if device not in ("auto", "cpu"):
        raise InputError(f"device: torch finds no {device} here. Use 'cpu' or 'auto'.")
    room = psutil.virtual_memory().available / (IDLE_WORKER_BYTES + step_bytes)
    return ["cpu"] * (workers or max(1, min(joblib.cpu_count(only_physical_cores=True), int(room))))


@cache
def _gpu_count() -> int:
    if not shutil.which("nvidia-smi") and not shutil.which("rocm-smi"):
        return 0
    script = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-P", "-c", script]))
