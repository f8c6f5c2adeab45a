"""Convolutions on tiny feature maps as matrix products.

At 32 px a ResNet's last maps are 4x4, 2x2 and 1x1. Many taps of a 3x3 kernel then meet only
padding, and the library's convolutions, built for large maps, run far below the processor's peak.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

# Where Toom-Cook evaluates, beside infinity. This set rounds less than the usual 0, ±1, ±2.
POINTS = (0, 1, -1, 0.5, -2)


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
            return outputs.view(len(maps), -1, 1, 1)
        return outputs.view(len(maps), self.out_side, self.out_side, -1).permute(0, 3, 1, 2)

    def by_library(self, maps: Tensor) -> Tensor:
        """Where every tap is live, a GPU gains nothing from the forms below."""
        kernel = self.weight.permute(2, 1, 0).reshape(self.stock_weight.shape)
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


class WinogradConv(SmallMapConv):
    """A 3x3 kernel in 9 products for a 2x2 map, or 36 for a 4x4 one, in place of 36 and 144.

    See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
    """

    mix_inputs: Tensor
    mix_taps: Tensor
    mix_products: Tensor

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__(conv, side)
        for name, matrix in _winograd_matrices(side).items():
            both_axes = self.weight.new_tensor(np.kron(matrix, matrix))
            self.register_buffer(name, both_axes, persistent=False)

    def convolve(self, positions: Tensor) -> Tensor:
        inputs = _mix(self.mix_inputs, _Swap.apply(positions))
        taps = (
            _LessCentre.apply(self.weight)
            if self.out_side == 2
            else _mix(self.mix_taps, self.weight)
        )
        products = torch.bmm(inputs, taps)
        return _Swap.apply(_mix(self.mix_products, products))


def cheaper_form(conv: nn.Conv2d, side: int) -> SmallMapConv | None:
    """None where the library's own convolution measures faster on the CPU."""
    if conv.groups > 1 or conv.bias is not None or conv.dilation != (1, 1):
        return None
    geometry = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    out_side = (side + 2 * geometry[2] - geometry[0]) // geometry[1] + 1
    # On 8x8 maps, Winograd's mixing moves so much memory that it costs what it saves.
    if geometry == (3, 1, 1) and side in (2, 4):
        return WinogradConv(conv, side)
    return GatheredConv(conv, side) if out_side <= 4 else None


def _reads(conv: nn.Conv2d, side: int) -> Tensor:
    """(outputs, taps): the position that each tap reads, counted from 1; 0 is padding."""
    numbers = torch.arange(1.0, side * side + 1, device=conv.weight.device).view(1, 1, side, side)
    geometry: Any = conv.kernel_size, conv.dilation, conv.padding, conv.stride
    return functional.unfold(numbers, *geometry)[0].T.long()


def _winograd_matrices(side: int) -> dict[str, Any]:
    """Along one axis, the result is `products @ ((inputs @ signal) * (taps @ kernel))`."""
    if side == 2:
        return {
            "mix_inputs": [[1, 0], [1, 1], [0, 1]],
            "mix_taps": [[1, -1, 0], [0, 1, 0], [0, -1, 1]],
            "mix_products": [[0, 1, 1], [1, 1, 0]],
        }

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])

    return {
        "mix_inputs": np.linalg.inv(evaluation(side + 2)).T[:, 1:-1],
        "mix_taps": evaluation(3),
        "mix_products": evaluation(side).T,
    }


def _mix(matrix: Tensor, values: Tensor) -> Tensor:
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])


class _LessCentre(torch.autograd.Function):
    """The 2x2 map's `mix_taps` as subtractions, which take a third of the matrix product's time."""

    @staticmethod
    def forward(ctx: Any, taps: Tensor) -> Tensor:
        mixed = taps.clone()
        for axis in mixed.view(3, 3, -1), mixed.view(3, 3, -1).transpose(0, 1):
            axis[0].sub_(axis[1])
            axis[2].sub_(axis[1])
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # In place: the product that follows is the only one to use the mixed taps.
        gradient = gradient.contiguous()
        for axis in gradient.view(3, 3, -1), gradient.view(3, 3, -1).transpose(0, 1):
            axis[1].sub_(axis[0]).sub_(axis[2])
        return gradient


class _Swap(torch.autograd.Function):
    """Swaps the first two axes in memory, for gradients too: batch norm needs channels-last."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.transpose(0, 1).contiguous()
