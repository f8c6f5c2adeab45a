"""Convolutions on tiny feature maps as matrix products over their live taps.

At 32 px a ResNet's last two stages see maps of 2x2 and 1x1. Most taps of a 3x3 kernel then meet
only padding, and convolution kernels built for large maps run far below the processor's peak.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`. On AMD processors oneDNN's product is twice as fast as MKL's."""
    if inputs.is_cpu and inputs.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return functional.linear(inputs.to_mkldnn(), weight).to_dense()
    return functional.linear(inputs, weight)


class SmallMapConv(nn.Module):
    """Equal to `conv` on square maps of one size. `weight` is (out, live taps, in)."""

    stock_weight: Tensor
    live_taps: Tensor
    gather: Tensor

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__()
        # Unfolding a map of position numbers shows which position each tap reads; 0 is padding.
        numbers = torch.arange(1.0, side * side + 1).view(1, 1, side, side)
        geometry = conv.kernel_size, conv.dilation, conv.padding, conv.stride
        reads = functional.unfold(numbers, *geometry)[0].T.long()  # type: ignore[arg-type]
        live_taps = reads.any(dim=0).nonzero().flatten()
        reads = reads[:, live_taps]
        self.out_side = round(len(reads) ** 0.5)
        self.padded = bool((reads == 0).any())
        # When every output sees every position, one dense matrix does it with no padding at all.
        self.dense = self.padded and bool(((reads > 0).sum(dim=1) == side * side).all())
        if self.dense:
            gather = reads.argsort(dim=1)[:, -side * side :]
        else:
            gather = reads if self.padded else reads - 1
        self.reads_all_in_order = gather.flatten().tolist() == list(range(side * side))

        stock_weight = conv.weight.detach()
        self.weight = nn.Parameter(stock_weight.flatten(2)[:, :, live_taps].mT.contiguous())
        self.register_buffer("stock_weight", stock_weight, persistent=False)
        self.register_buffer("live_taps", live_taps, persistent=False)
        self.register_buffer("gather", gather, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        # A 1x1 map fits either layout, and batch norm is ten times slower when the two are mixed.
        single = maps.shape[-1] == 1
        positions = maps.flatten(1)[:, None] if single else maps.permute(0, 2, 3, 1).flatten(1, 2)
        if self.dense:
            matrix = _SpreadTaps.apply(self.weight, self.gather)
            outputs = linear(positions.flatten(1), matrix)
        else:
            if self.padded:
                positions = functional.pad(positions, (0, 0, 1, 0))
            if not self.reads_all_in_order:
                positions = positions.index_select(1, self.gather.flatten())
            matrix = self.weight.flatten(1)
            outputs = linear(positions.reshape(-1, matrix.shape[1]), matrix)
        if self.out_side == 1:
            return outputs[:, :, None, None]
        return outputs.view(len(maps), self.out_side, self.out_side, -1).permute(0, 3, 1, 2)

    def as_kernel(self, live: Tensor, dead_scale: Tensor | float) -> Tensor:
        """Put values shaped like `weight` into the stock kernel, whose dead taps are scaled."""
        kernel = (self.stock_weight * dead_scale).contiguous()
        kernel.flatten(2)[:, :, self.live_taps] = live.mT
        return kernel


class _SpreadTaps(torch.autograd.Function):
    """Taps (out, taps, in) to the matrix (outputs x out, positions x in) that `gather` lays out.

    Autograd's own indexing would zero and add a whole kernel for each output.
    """

    @staticmethod
    def forward(ctx, weight: Tensor, gather: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        ctx.gather, ctx.shape = gather, weight.shape
        matrix = weight.new_empty(len(gather), len(weight), gather.shape[1], weight.shape[2])
        for block, taps in zip(matrix, gather, strict=True):
            torch.index_select(weight, 1, taps, out=block)
        return matrix.flatten(2).flatten(0, 1)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[no-untyped-def]
        total = gradient.new_zeros(ctx.shape)
        blocks = gradient.reshape(len(ctx.gather), ctx.shape[0], -1, ctx.shape[2])
        for block, taps in zip(blocks, ctx.gather, strict=True):
            total.index_add_(1, taps, block)
        return total, None
