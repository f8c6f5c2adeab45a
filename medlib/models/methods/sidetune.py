"""Side-Tuning (Zhang et al., 2020): a trained CNN blended with the frozen ViT's features."""

import torch
from torch import Tensor, nn

from medlib.models.backbones import ALEXNET
from medlib.models.classifier import Pretrained
from medlib.models.networks import Networks
from medlib.models.tower import Adapted, Normalise


class SideNetwork(Pretrained):
    def __init__(self, networks: Networks) -> None:
        super().__init__()
        self.network, config = networks.stock(1)
        self.network.to(memory_format=torch.channels_last)
        self.config = config | {"num_classes": 0}
        self.normalise = Normalise(config)
        if config["architecture"] != ALEXNET:
            self.network.reset_classifier(0)  # type: ignore[operator]
        with torch.no_grad():
            blank = torch.zeros(1, 1, networks.input_size, networks.input_size)
            self.width = self.eval()(blank).shape[1]
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))


class Sidetune(Adapted):
    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__(networks, class_count)
        self.side = SideNetwork(networks)
        self.project = nn.Linear(self.side.width, self.tower.width, bias=False)
        self.blend = nn.Parameter(torch.zeros(()))

    def features(self, images: Tensor) -> Tensor:
        share = self.blend.sigmoid()
        return share * self.tower(images) + (1 - share) * self.project(self.side(images))
