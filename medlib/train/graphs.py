"""CUDA graphs. A GPU runs a small step faster than Python can launch its hundreds of kernels."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from medlib.train.turns import random_state

# A graph keeps its own copy of a step's memory. Larger steps fill the card without one.
LARGEST_SHARE_OF_MEMORY = 1 / 32


def pay(device: torch.device, step_bytes: int) -> bool:
    """`step_bytes` is 0 until a first step has measured it."""
    return device.type == "cuda" and 0 < step_bytes < LARGEST_SHARE_OF_MEMORY * _memory(device)


class Replayer:
    """Calls one function that only changes tensors in place.

    For each length of input, the first call is an ordinary one and the second is recorded.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.warm: set[int] = set()
        self.graphs: dict[int, tuple[Callable[[], None], list[Tensor]]] = {}

    def call(self, function: Callable[..., None], *inputs: Tensor) -> None:
        length = len(inputs[0])
        if length not in self.warm:
            before = random_state(self.device)
            function(*inputs)
            # Graphs that run side by side would share one counter of random numbers.
            if all(state.equal(before[name]) for name, state in random_state(self.device).items()):
                self.warm.add(length)
            return
        if length not in self.graphs:
            slots = [tensor.clone() for tensor in inputs]
            self.graphs[length] = record(lambda: function(*slots), self.device), slots
        replay, slots = self.graphs[length]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        replay()


def record(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Note `work`'s kernels on the current stream, without running them. Returns what does.

    `torch.cuda.graph` would wait for every other run on the card.
    """
    # Finished runs' graphs leave their memory reserved, and it cannot be freed while recording.
    # Other processes may be using the card too, so what counts is how much of it is free.
    if torch.cuda.mem_get_info(device)[0] < _memory(device) / 2:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # collecting an old graph would spoil this one
    graph.capture_begin()
    try:
        with _refusing_to_wait():
            work()
    except Exception:
        with contextlib.suppress(RuntimeError):  # its complaint would hide the cause
            graph.capture_end()
        raise
    finally:
        gc.enable()
    graph.capture_end()
    return graph.replay


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """torch then raises before CUDA does, whose own error would leave the recording half open."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
