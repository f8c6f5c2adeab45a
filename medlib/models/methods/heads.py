"""Heads on frozen pooled features."""

from typing import Self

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
