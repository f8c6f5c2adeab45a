"""What a worker can be asked to do."""

from collections.abc import Callable
from typing import Any

import torch

from medlib.models.convert import convert
from medlib.train.batches import preview
from medlib.train.loop import train
from medlib.train.pace import measure_pace
from medlib.train.processor import at_full_speed
from medlib.train.restoring import explain, export, familiar
from medlib.train.turns import Work, isolated

AT_ONCE: dict[str, Callable] = {
    "convert": convert,
    "explain": explain,
    "export": export,
    "familiar": familiar,
    "preview": preview,
    "pace": measure_pace,
}


def start(device: torch.device, task: str, arguments: tuple) -> Work[Any]:
    if task == "train":
        return (yield from isolated(train(arguments[0], device), device))
    return AT_ONCE[task](device, *arguments)


def do_here(device_name: str, task: str, arguments: tuple, advance: Callable[[int], None]) -> Any:
    """In the calling process, whose own random numbers go on as if nothing had happened."""
    device = torch.device(device_name)
    work = start(device, task, arguments)
    with at_full_speed(device), torch.random.fork_rng(devices=[]):
        try:
            while True:
                advance(next(work))
        except StopIteration as end:
            return end.value
