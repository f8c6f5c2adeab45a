"""What the training loop needs of a model."""

import torch
from torch import Tensor, nn


class Pretrained(nn.Module):
    """A backbone inside a classifier, with the config that rebuilds it."""

    network: nn.Module
    config: dict

    def stock_state(self) -> dict[str, Tensor]:
        """The weights as stock timm names and shapes them."""
        return self.network.state_dict()


class Classifier(nn.Module):
    """From images in [0, 1], (batch, 1 or 3, side, side), to logits."""

    # Whether its first part is frozen, so that that part's output can be cached.
    has_prefix = False

    def forward(self, images: Tensor) -> Tensor:
        return self.from_prefix(self.prefix(images))

    def placed(self, images: Tensor, domains: Tensor) -> Tensor:
        """Logits, given each image's domain. Only a model that fills cells reads those."""
        return self(images)

    def prefix(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def from_prefix(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def new_head(self) -> nn.Module:
        return getattr(self, "head", nn.Identity())

    def sizes(self) -> dict[str, int]:
        """Parameter counts, and the width of the features that the `head` reads."""
        head = self.new_head()
        in_head = sum(weight.numel() for weight in head.parameters())
        return {
            "trainable": sum(w.numel() for w in self.parameters() if w.requires_grad),
            "backbone": sum(weight.numel() for weight in self.parameters()) - in_head,
            "head": in_head,
            "width": getattr(head, "in_features", -1),
        }

    def undecayed(self) -> list[nn.Parameter]:
        """Parameters that take no weight decay."""
        return []

    def diagnostics(self) -> dict[str, list]:
        """What to record about the model, as of the images that it last predicted."""
        return {}

    def compile_blocks(self) -> None:
        """Compile the part that repeats, if there is one."""

    def backbones(self) -> list[Pretrained]:
        return [module for module in self.modules() if isinstance(module, Pretrained)]

    def learned_state(self) -> dict[str, Tensor]:
        """All that training changes: trainable weights and running statistics."""
        return {
            name: value.detach()
            for name, value in self.state_dict(keep_vars=True).items()
            if value.requires_grad or not isinstance(value, nn.Parameter)
        }

    @torch.no_grad()
    def load_learned(self, state: dict[str, Tensor]) -> None:
        own = self.state_dict()
        for name, value in state.items():
            own[name].copy_(value.view_as(own[name]))

    def own_state(self) -> dict[str, Tensor]:
        """The weights outside the backbones."""
        inside = tuple(
            f"{name}." if name else ""
            for name, module in self.named_modules()
            if isinstance(module, Pretrained)
        )
        return {k: value for k, value in self.state_dict().items() if not k.startswith(inside)}
