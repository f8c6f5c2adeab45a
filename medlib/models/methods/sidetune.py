"""Side-Tuning (Zhang et al., 2020): a trained CNN blended with the frozen ViT's features."""

import torch
from torch import Tensor, nn

from medlib.models.methods.cnn import Convolutional
from medlib.models.networks import Networks
from medlib.models.tower import Adapted


class Sidetune(Adapted):
    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__(networks, class_count)
        self.side = Convolutional(networks, 1)
        self.project = nn.Linear(self.side.width, self.tower.width, bias=False)
        self.blend = nn.Parameter(torch.zeros(()))

    def features(self, images: Tensor) -> Tensor:
        share = self.blend.sigmoid()
        return share * self.tower(images) + (1 - share) * self.project(self.side(images))
