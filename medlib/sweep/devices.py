"""Where runs train: a list with a device for each run that trains at once.

Each "cpu" is a process of its own. Equal names with a number, such as "cuda:0", share one.
"""

import os
import shutil
import subprocess
import sys
from functools import cache

import joblib
import psutil

from medlib.errors import InputError
from medlib.sweep.local import SMALL_RUNS_PER_GPU
from medlib.workers import Here

IDLE_WORKER_BYTES = 1.2e9
# A step this small leaves most of a card idle, so several runs share it.
SMALL_STEP_BYTES = 4e8


def worker_devices(device: str, workers: int | None, step_bytes: float = 0) -> list[str]:
    """By default every GPU, or else one worker a core as far as memory allows."""
    if workers == 0:
        return [Here(worker_devices(device, 1)[0])]
    gpus = [f"cuda:{index}" for index in range(0 if device == "cpu" else _gpu_count())]
    if device not in ("auto", "cuda"):
        gpus = [gpu for gpu in gpus if gpu == device]
    if gpus:
        each = SMALL_RUNS_PER_GPU if step_bytes < SMALL_STEP_BYTES else 1
        return [gpus[index % len(gpus)] for index in range(workers or each * len(gpus))]
    if device not in ("auto", "cpu"):
        raise InputError(f"device: torch finds no {device} here. Use 'cpu' or 'auto'.")
    room = _free_bytes() / (IDLE_WORKER_BYTES + step_bytes)
    return ["cpu"] * (workers or max(1, min(joblib.cpu_count(only_physical_cores=True), int(room))))


def has_gpu() -> bool:
    return _gpu_count() > 0


def _free_bytes() -> int:
    """Slurm grants a job less than its node has, and says how much in megabytes."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * joblib.cpu_count()
    granted = 2**20 * (int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu)
    return min(psutil.virtual_memory().available, granted or sys.maxsize)


@cache
def _gpu_count() -> int:
    if not shutil.which("nvidia-smi") and not shutil.which("rocm-smi"):
        return 0
    script = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-P", "-c", script]))
