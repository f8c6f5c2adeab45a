"""Heads on frozen pooled features."""

import itertools
from typing import Self

import torch
from torch import Tensor, nn

from medlib.models.networks import Networks
from medlib.models.tower import Adapted


class Linear(Adapted):
    has_prefix = True

    def prefix(self, images: Tensor) -> Tensor:
        return self.tower(images)

    def from_prefix(self, features: Tensor) -> Tensor:
        return self.head(features)

    def train(self, mode: bool = True) -> Self:
        """The tower acts alike in both modes, and walking it costs as much as several steps."""
        self.training = mode
        for part in self.children():
            if part is not self.tower:
                part.train(mode)
        return self


class MLP3(Linear):
    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__(networks, class_count)
        width = self.tower.width
        self.hidden = nn.Sequential()
        for _ in range(2):
            self.hidden.extend(
                [nn.Linear(width, width), nn.ReLU(), nn.BatchNorm1d(width), nn.Dropout(0.1)]
            )

    def from_prefix(self, features: Tensor) -> Tensor:
        return self.head(self.hidden(features))


class Depths(Linear):
    """A linear head on the first token and the mean patch after each quarter of the blocks.

    It reads the last `quarters` of those, standardised. Earlier blocks keep colour and texture.
    """

    def __init__(self, networks: Networks, class_count: int, quarters: int) -> None:
        super().__init__(networks, class_count)
        self.width = 2 * self.tower.width * min(quarters, 4)
        self.hidden = nn.Sequential(nn.BatchNorm1d(self.width, affine=False), nn.Dropout(0.5))
        self.head = nn.Linear(self.width, class_count)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def prefix(self, images: Tensor) -> Tensor:
        tower, features = self.tower, []
        tokens, ends = tower.embed(images), [tower.depth * part // 4 for part in range(5)]
        for start, end in itertools.pairwise(ends):
            for index in range(start, end):
                tokens = tower.block(index, tokens, keep_patches=True)
            normed = tower.network.norm(tokens)
            features += [normed[:, 0], normed[:, tower.leading :].mean(dim=1)]
        return torch.cat(features, dim=1)

    def from_prefix(self, features: Tensor) -> Tensor:
        return self.head(self.hidden(features[:, -self.width :]))
