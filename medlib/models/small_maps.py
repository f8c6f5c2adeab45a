"""Convolutions on tiny feature maps as matrix products.

At 32 px a ResNet's maps are 8x8, 4x4, 2x2 and 1x1. Many taps of a 3x3 kernel then meet only
padding, and the library's convolutions, built for large maps, run far below the processor's peak.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class SmallMapConv(nn.Module):
    """Equal to `conv` on square maps of one size. `weight` is (live taps, in, out)."""

    stock_weight: Tensor
    live_taps: Tensor

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__()
        stock_weight, reads = conv.weight.detach(), _reads(conv, side)
        self.register_buffer("stock_weight", stock_weight, persistent=False)
        self.register_buffer("live_taps", reads.any(dim=0), persistent=False)
        self.weight = nn.Parameter(
            stock_weight.flatten(2)[:, :, self.live_taps].permute(2, 1, 0).contiguous()
        )
        self.out_side = round(len(reads) ** 0.5)
        self.stride, self.padding = conv.stride, conv.padding

    def forward(self, maps: Tensor) -> Tensor:
        # Weights keep one layout everywhere, so that a run can move between a GPU and a CPU.
        if not maps.is_cpu and len(self.weight) == len(self.live_taps):
            return self.by_library(maps)
        # A 1x1 map fits either layout, and batch norm is ten times slower when the two are mixed.
        single = maps.shape[-1] == 1
        outputs = self.convolve(
            maps.flatten(1)[:, None] if single else maps.permute(0, 2, 3, 1).flatten(1, 2)
        )
        if self.out_side == 1:
            return outputs.view(maps.size(0), -1, 1, 1)
        return outputs.view(maps.size(0), self.out_side, self.out_side, -1).permute(0, 3, 1, 2)

    def by_library(self, maps: Tensor) -> Tensor:
        """Where every tap is live, a GPU gains nothing from the forms below."""
        kernel = self.weight.permute(2, 0, 1).contiguous().unflatten(1, self.stock_weight.shape[2:])
        kernel = kernel.permute(0, 3, 1, 2)
        return functional.conv2d(maps, kernel, None, self.stride, self.padding)

    def convolve(self, positions: Tensor) -> Tensor:
        """(batch, positions, in) to the outputs, in the same order."""
        raise NotImplementedError

    def as_kernel(self, live: Tensor, dead_scale: Tensor | float) -> Tensor:
        """Put values shaped like `weight` into the stock kernel, whose dead taps are scaled."""
        kernel = (self.stock_weight * dead_scale).contiguous()
        kernel.flatten(2)[:, :, self.live_taps] = live.permute(2, 1, 0)
        return kernel


class GatheredConv(SmallMapConv):
    """Lines up what each output's live taps read, and multiplies once."""

    gather: Tensor

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__(conv, side)
        reads = _reads(conv, side)[:, self.live_taps].flatten()
        self.padded = 0 in reads
        self.in_order = reads.tolist() == list(range(1, side * side + 1))
        self.register_buffer("gather", reads if self.padded else reads - 1, persistent=False)

    def convolve(self, positions: Tensor) -> Tensor:
        if self.padded:
            positions = functional.pad(positions, (0, 0, 1, 0))
        if not self.in_order:
            positions = positions.index_select(1, self.gather)
        matrix = self.weight.flatten(0, 1)
        return positions.reshape(-1, len(matrix)) @ matrix


class TransformedConv(SmallMapConv):
    """A 3x3 kernel as elementwise products in another basis.

    Maps of side 2, 4 and 8 take 9, 37 and 121 products, in place of 36, 144 and 576.
    """

    mix_inputs: Tensor
    mix_taps: Tensor
    mix_products: Tensor

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__(conv, side)
        matrices = _winograd_matrices() if side == 2 else _fourier_matrices(side)
        for name, matrix in zip(("mix_inputs", "mix_taps", "mix_products"), matrices, strict=True):
            self.register_buffer(name, self.weight.new_tensor(matrix), persistent=False)

    def convolve(self, positions: Tensor) -> Tensor:
        inputs = _mix(self.mix_inputs, _Swap.apply(positions))
        products = torch.bmm(inputs, _mix(self.mix_taps, self.weight))
        return _Swap.apply(_mix(self.mix_products, products))


def cheaper_form(conv: nn.Conv2d, side: int) -> SmallMapConv | None:
    """None where the library's own convolution measures faster on the CPU."""
    if conv.groups > 1 or conv.bias is not None or conv.dilation != (1, 1):
        return None
    geometry = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    out_side = (side + 2 * geometry[2] - geometry[0]) // geometry[1] + 1
    if geometry == (3, 1, 1) and 2 <= side <= 8:
        return TransformedConv(conv, side)
    return GatheredConv(conv, side) if out_side <= 4 else None


def _reads(conv: nn.Conv2d, side: int) -> Tensor:
    """(outputs, taps): the position that each tap reads, counted from 1; 0 is padding."""
    numbers = torch.arange(1.0, side * side + 1, device=conv.weight.device).view(1, 1, side, side)
    geometry: Any = conv.kernel_size, conv.dilation, conv.padding, conv.stride
    return functional.unfold(numbers, *geometry)[0].T.long()


def _winograd_matrices() -> list[np.ndarray]:
    """For a 2x2 map. The result is `products @ ((inputs @ map) * (taps @ kernel))`."""
    inputs = [[1, 0], [1, 1], [0, 1]]
    taps = [[1, -1, 0], [0, 1, 0], [0, -1, 1]]
    products = [[0, 1, 1], [1, 1, 0]]
    return [np.kron(one_axis, one_axis) for one_axis in (inputs, taps, products)]


def _fourier_matrices(side: int) -> list[np.ndarray]:
    """The same three, by a Fourier transform, which unlike Winograd's does not magnify rounding.

    With a period one longer than the map, a single line of zeros pads both edges. A complex product
    takes three real ones, of its factors' projections at angles of 0, 60 and 120 degrees.
    """
    period = side + 1
    # A frequency that is its own conjugate is real. Of the other pairs, one member is enough.
    conjugates = {f: (-f[0] % period, -f[1] % period) for f in np.ndindex(period, period)}
    reals = [f for f, conjugate in conjugates.items() if f == conjugate]
    halves = [f for f, conjugate in conjugates.items() if f < conjugate]
    frequencies = 2 * np.pi / period * np.vstack([reals, np.repeat(halves, 3, axis=0)])
    angles = np.pi / 3 * np.array([0] * len(reals) + [0, 1, 2] * len(halves))[:, None]
    phases = frequencies @ np.array(list(np.ndindex(side, side))).T
    tap_phases = frequencies @ (1 - np.array(list(np.ndindex(3, 3)))).T
    products = np.cos(phases + 2 * angles) / period**2
    products[len(reals) :] *= 8 / 3
    return [np.cos(phases + angles), np.cos(tap_phases + angles), products.T.copy()]


def _mix(matrix: Tensor, values: Tensor) -> Tensor:
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])


class _Swap(torch.autograd.Function):
    """Swaps the first two axes in memory, for gradients too: batch norm needs channels-last."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.transpose(0, 1).contiguous()
