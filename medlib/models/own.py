"""A user's own network."""

import copy

import torch
from torch import Tensor, nn

from medlib.errors import RunError
from medlib.models.classifier import Classifier
from medlib.models.networks import Networks


class OwnNetwork(Classifier):
    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__()
        assert networks.own
        # The function may hand out one module every time, which training must not change.
        self.network = copy.deepcopy(networks.own.function(class_count))
        if not isinstance(self.network, nn.Module):
            raise RunError("network(class_count) must return a torch.nn.Module.")
        side = networks.input_size
        with torch.no_grad():  # this also gives lazy modules their shapes
            logits = self.eval().cpu()(torch.zeros(2, 3, side, side))
        if (shape := tuple(getattr(logits, "shape", ()))) != (2, class_count):
            raise RunError(
                f"network: for 2 images its module must give logits (2, {class_count}), not "
                f"{shape or type(logits).__name__}."
            )

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.expand(-1, 3, -1, -1).contiguous())
