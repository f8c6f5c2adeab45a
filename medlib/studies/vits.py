"""A study's ViTs by name, and the models that methods make of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from medlib.errors import InputError, listing
from medlib.models import checkpoints
from medlib.models.methods import METHODS
from medlib.spec import Backbone, ModelSpec, Run
from medlib.store import Store

PAPER_FAMILIES = "dinov2", "mae", "moco-v3"


@dataclass
class Vits:
    store: Store
    image_size: int
    side_backbone: str
    found: dict[str, Backbone] = field(default_factory=dict)

    def model(self, method: str, names: Sequence[str], options: Mapping[str, Any]) -> ModelSpec:
        """`names` has one ViT, or two experts."""
        options, networks = METHODS[method].defaults() | dict(options), [*map(self.vit, names)]
        if options.get("fusion") == "block":
            _check_coupling(*networks)
        if METHODS[method].second == "side":
            networks.append(self._side_network)
        return ModelSpec(
            tuple(networks), method, tuple(sorted(options.items())), METHODS[method].version
        )

    def vit(self, name: str) -> Backbone:
        if name not in self.found:
            backbone = checkpoints.find_vit(name, self.store)
            if (patch := checkpoints.geometry(backbone)["patch"]) > self.image_size:
                raise InputError(
                    f"image_size: {backbone.name} needs {patch} px or more, one patch."
                )
            # Tables tell backbones apart by name, and many checkpoints are called best.pth.
            if any(v.name == backbone.name and v != backbone for v in self.found.values()):
                backbone = replace(backbone, name=f"{backbone.name} ({len(self.found) + 1})")
            self.found[name] = backbone
        return self.found[name]

    def notes(self) -> list[str]:
        return [
            checkpoints.describe(backbone)
            + " A stand-in for the paper's." * (name.partition(":")[0] not in PAPER_FAMILIES)
            for name, backbone in self.found.items()
        ]

    def step_bytes(self, run: Run) -> float:
        """About 16 vectors are kept for each token in each block."""
        vits = run.model.backbones[: 2 if METHODS[run.model.method].second == "medical" else 1]
        prompts = float(dict(run.model.options).get("length", 0))
        return sum(
            64 * run.recipe.batch_size * shape["width"] * shape["depth"]
            * ((self.image_size / shape["patch"]) ** 2 + prompts)
            for shape in map(checkpoints.geometry, vits)
        )  # fmt: skip

    @cached_property
    def _side_network(self) -> Backbone:
        return checkpoints.find_side_network(self.side_backbone, self.store)


def _check_coupling(general: Backbone, medical: Backbone) -> None:
    one, other = checkpoints.geometry(general), checkpoints.geometry(medical)
    names = {"width": "width", "depth": "depth", "leading": "leading tokens", "pooling": "pooling"}
    if unequal := [f"{names[k]} {one[k]} against {other[k]}" for k in names if one[k] != other[k]]:
        raise InputError(
            f"{general.name} and {medical.name} cannot be coupled block by block: "
            f"{listing(unequal)}. Set fusion to 'output', which takes any pair."
        )
