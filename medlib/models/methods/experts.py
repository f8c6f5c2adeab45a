"""Med-VTAB's MoE-Adapter and GMoE-Adapter (section 4.1): two towers, each with its adapters."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from medlib.models.methods.adapters import adapted_features, bottlenecks
from medlib.models.networks import Networks
from medlib.models.tower import Adapted, Tower


class Sum(nn.Module):
    def forward(self, general: Tensor, medical: Tensor, cues: list[Tensor]) -> Tensor:
        return general + medical


class Gate(nn.Module):
    """The general expert's share of each feature. It may depend on each expert's cue."""

    def __init__(self, width: int, reads_input: bool) -> None:
        super().__init__()
        self.logit = nn.Parameter(torch.zeros(width))
        self.slopes = nn.Parameter(torch.zeros(2, 1, width)) if reads_input else None
        self.total: Tensor | float = 0.0
        self.images = 0

    def forward(self, general: Tensor, medical: Tensor, cues: list[Tensor]) -> Tensor:
        logit = self.logit.expand(general.size(0), -1)
        if self.slopes is not None:
            logit = logit + (self.slopes * torch.stack(cues)).sum(dim=0)
        share = logit.sigmoid()
        if not (self.training or torch.compiler.is_exporting()):
            self.total, self.images = self.total + share.detach().sum(0), self.images + len(share)
        share = share if general.ndim == 2 else share[:, None]
        return share * general + (1 - share) * medical

    def train(self, mode: bool = True) -> Self:
        self.total, self.images = 0.0, 0
        return super().train(mode)


class MoE(Adapted):
    """With `fusion="block"` the towers also share their adapters' outputs after every block."""

    def __init__(self, networks: Networks, class_count: int, width: int, fusion: str) -> None:
        super().__init__(networks, class_count)
        general, self.coupled = self.tower, fusion == "block"
        # Coupled towers exchange token for token, so the second takes the first's patch grid.
        self.medical = Tower(networks, 1, general.side // general.patch if self.coupled else None)
        self.adapters = bottlenecks(general, width)
        self.medical_adapters = bottlenecks(self.medical, width)
        equal = general.width == self.medical.width
        self.project = nn.Identity() if equal else nn.Linear(self.medical.width, general.width)
        self.mixers = nn.ModuleList(Sum() for _ in range(1 + general.depth * self.coupled))

    def features(self, images: Tensor) -> Tensor:
        if self.coupled:
            general, medical = self._coupled_features(images)
        else:
            general = adapted_features(self.tower, self.adapters, images)
            medical = self.project(adapted_features(self.medical, self.medical_adapters, images))
        return self.mixers[-1](general, medical, [general, medical])

    def _coupled_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        general, medical = self.tower.embed(images), self.medical.embed(images)
        for index in range(self.tower.depth):
            general, medical = self.tower.block(index, general), self.medical.block(index, medical)
            cues = [functional.layer_norm(t[:, 0], t.shape[-1:]) for t in (general, medical)]
            changes = self.adapters[index](general), self.medical_adapters[index](medical)
            change = self.mixers[index](*changes, cues)
            general, medical = general + change, medical + change
        return self.tower.pool(general), self.medical.pool(medical)


class GMoE(MoE):
    def __init__(
        self, networks: Networks, class_count: int, width: int, fusion: str, gate: str
    ) -> None:
        super().__init__(networks, class_count, width, fusion)
        self.mixers = nn.ModuleList(Gate(self.tower.width, gate == "input") for _ in self.mixers)

    def undecayed(self) -> list[nn.Parameter]:
        return list(self.mixers.parameters())

    def diagnostics(self) -> dict[str, list]:
        """Each gate's mean share for the general expert (gates, width); the output's is last."""
        gates = [gate for gate in self.mixers if isinstance(gate, Gate)]
        return {"gates": [torch.as_tensor(g.total / max(g.images, 1)).tolist() for g in gates]}
