"""Any timm network with all its weights trained, as in the multi-domain paper."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from medlib.models.classifier import Classifier, Pretrained
from medlib.models.networks import Networks
from medlib.models.small_maps import SmallMapConv, cheaper_form


class Stock(Classifier, Pretrained):
    """Images go in as they are, without the backbone's own normalisation."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        # Counted before any tuning, so that it describes the stock network.
        self.trainable_params = sum(weight.numel() for weight in network.parameters())

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.expand(-1, 3, -1, -1))

    def sizes(self) -> dict[str, int]:
        network: Any = self.network
        head = sum(weight.numel() for weight in network.get_classifier().parameters())
        sizes = {"trainable": self.trainable_params, "backbone": self.trainable_params - head}
        return sizes | {"head": head, "width": network.num_features}


class TunedResNet(Stock):
    """A timm ResNet at one input size: the same function and training for less arithmetic."""

    def __init__(self, network: timm.models.ResNet, input_size: int) -> None:
        super().__init__(network.to(memory_format=torch.channels_last))
        for name, (conv, side) in _convolutions(network, input_size).items():
            if replacement := cheaper_form(conv, side):
                network.set_submodule(name, replacement)
        if isinstance(network.conv1, nn.Conv2d):
            network.conv1 = GreyAwareStem(network.conv1)  # type: ignore[assignment]
        if isinstance(network.act1, nn.ReLU) and isinstance(network.maxpool, nn.MaxPool2d):
            # The two commute, and after pooling there is a quarter as much to rectify.
            network.act1, network.maxpool = network.maxpool, network.act1
        # Dead taps get no gradient but still decay. One number stands in for them all.
        self.dead_tap_scale = nn.Parameter(torch.ones(()))

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(self.network.conv1, GreyAwareStem):
            images = images.expand(-1, 3, -1, -1)
        # Optimisers skip a parameter without a gradient, so give it one of zero.
        return self.network(images) + 0 * self.dead_tap_scale

    @torch.no_grad()
    def stock_state(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        for name, module in self.network.named_modules():
            if isinstance(module, SmallMapConv):
                state[f"{name}.weight"] = module.as_kernel(module.weight, self.dead_tap_scale)
        return state


class GreyAwareStem(nn.Module):
    """Convolves a grey image once, with the kernel summed over its three channels."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.stride, self.padding = conv.weight, conv.stride, conv.padding

    def forward(self, images: Tensor) -> Tensor:
        weight = self.weight.sum(dim=1, keepdim=True) if images.shape[1] == 1 else self.weight
        # With one channel the layout is ambiguous, and only `to` makes it channels-last.
        weight = weight.to(memory_format=torch.channels_last)
        return nn.functional.conv2d(images, weight, None, self.stride, self.padding)


def fastest_form(network: nn.Module, input_size: int, config: dict) -> Stock:
    is_resnet = type(network) is timm.models.ResNet
    model = TunedResNet(network, input_size) if is_resnet else Stock(network)  # type: ignore[arg-type]
    model.config = config
    return model


def with_new_head(networks: Networks, class_count: int) -> Stock:
    network, config = networks.stock(0)
    network.reset_classifier(class_count)  # type: ignore[operator]
    side, head = networks.input_size, {"num_classes": class_count}
    inputs = {"input_size": [3, side, side], "crop_pct": 1.0, "mean": [0.0] * 3, "std": [1.0] * 3}
    config |= head | {"pretrained_cfg": config["pretrained_cfg"] | head | inputs}
    return fastest_form(network, side, config)


def _convolutions(network: nn.Module, input_size: int) -> dict[str, tuple[nn.Conv2d, int]]:
    """Each plain convolution by name, with the side of the maps that it receives."""
    found = {name: module for name, module in network.named_modules() if type(module) is nn.Conv2d}
    sides: dict[nn.Module, int] = {}
    hooks = [
        conv.register_forward_pre_hook(lambda conv, maps: sides.update({conv: maps[0].shape[-1]}))
        for conv in found.values()
    ]
    with torch.no_grad():
        network.eval()(next(network.parameters()).new_zeros(1, 3, input_size, input_size))
    network.train()
    for hook in hooks:
        hook.remove()
    return {name: (conv, sides[conv]) for name, conv in found.items()}
