"""Any timm network as a task's backbone, with its own normalisation and a new head."""

import torch
from torch import Tensor, nn

from medlib.models.backbones import ALEXNET
from medlib.models.classifier import Classifier, Pretrained
from medlib.models.networks import Networks
from medlib.models.tower import Normalise


class GroupedConv(nn.Conv2d):
    """In float32 on a CPU, where bfloat16 has no fast kernel for its gradients."""

    def forward(self, maps: Tensor) -> Tensor:
        if not maps.is_cpu:
            return super().forward(maps)
        with torch.autocast("cpu", enabled=False):
            return super().forward(maps.float()).to(maps.dtype)


class Convolutional(Pretrained):
    """From images to pooled features (batch, width)."""

    def __init__(self, networks: Networks, index: int) -> None:
        super().__init__()
        self.network, config = networks.stock(index)
        self.network.to(memory_format=torch.channels_last)
        for module in self.network.modules():
            if type(module) is nn.Conv2d and module.groups > 1:
                module.__class__ = GroupedConv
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


class Tuned(Classifier):
    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__()
        self.body = Convolutional(networks, 0)
        self.head = nn.Linear(self.body.width, class_count)
        # A random head's first gradients would disturb the pretrained weights.
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def prefix(self, images: Tensor) -> Tensor:
        return self.body(images)

    def from_prefix(self, features: Tensor) -> Tensor:
        return self.head(features)


class Frozen(Tuned):
    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__(networks, class_count)
        self.body.requires_grad_(False)

    def prefix(self, images: Tensor) -> Tensor:
        return self.body.eval()(images)
