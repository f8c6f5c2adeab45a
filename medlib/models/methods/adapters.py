"""Bottleneck adapters, one for each block."""

from functools import partial

from torch import Tensor, nn

from medlib.models.networks import Networks
from medlib.models.tower import Adapted, Tower


def bottlenecks(tower: Tower, width: int) -> nn.ModuleList:
    """Each starts as the zero function. With both matrices at zero, neither would ever learn."""
    adapters = nn.ModuleList()
    for _ in range(tower.depth):
        down, up = nn.Linear(tower.width, width), nn.Linear(width, tower.width)
        nn.init.xavier_uniform_(down.weight)
        for weight in down.bias, up.weight, up.bias:
            nn.init.zeros_(weight)
        adapters.append(nn.Sequential(down, nn.GELU(), up))
    return adapters


def adapted_features(
    tower: Tower, adapters: nn.ModuleList, images: Tensor, placement: str = "block"
) -> Tensor:
    """Adapters follow each block, as in Med-VTAB, or its MLP branch, as in VPT."""
    tokens = tower.embed(images)
    for index, adapter in enumerate(adapters):
        if placement == "mlp":
            tokens = tower.block(index, tokens, after_mlp=partial(_residual, adapter))
        else:
            tokens = _residual(adapter, tower.block(index, tokens))
    return tower.pool(tokens)


class Adapters(Adapted):
    def __init__(self, networks: Networks, class_count: int, width: int, placement: str) -> None:
        super().__init__(networks, class_count)
        self.adapters, self.placement = bottlenecks(self.tower, width), placement

    def features(self, images: Tensor) -> Tensor:
        return adapted_features(self.tower, self.adapters, images, self.placement)


def _residual(adapter: nn.Module, tokens: Tensor) -> Tensor:
    return tokens + adapter(tokens)
