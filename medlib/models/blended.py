"""Several classifiers that answer as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medlib.models.classifier import Classifier
from medlib.spec import Blend


class Blended(Classifier):
    biases: Tensor

    def __init__(self, members: Sequence[Classifier], blend: Blend) -> None:
        super().__init__()
        self.members, self.weights = nn.ModuleList(members), blend.weights
        device = next(members[0].parameters()).device
        self.register_buffer("biases", torch.tensor(blend.biases, device=device))

    def forward(self, images: Tensor) -> Tensor:
        pairs = zip(self.weights, self.members, strict=True)
        return sum((weight * member(images) for weight, member in pairs), self.biases)
