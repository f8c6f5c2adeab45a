"""Get full-speed float32 matrix products out of an AMD processor."""

import contextlib
from collections.abc import Iterator
from functools import cache

import torch


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """MKL leaves AVX-512 unused on AMD processors, and oneDNN, which uses it, is twice as fast.

    torch hands float32 products to oneDNN only when they are *allowed* to round to bfloat16. That
    rounding needs AMX, so on other x86 processors the products stay float32.
    """
    with _through_onednn() if _stays_float32() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _through_onednn() -> Iterator[None]:
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@cache
def _stays_float32() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_amx_tile_supported():
        return False
    # Checked as well as reasoned: bfloat16 would round this number to 1.
    values = torch.full((256, 256), 1 + 2**-12)
    with _through_onednn():
        return (values @ torch.eye(256)).equal(values)
