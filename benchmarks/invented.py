"""Images and weights that need no download and nothing but torch and timm."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from medlib.digests import digest_of
from medlib.examples import Examples, Selection
from medlib.squares import write_view


def write_backbone(folder: Path, architecture: str, **model_args: object) -> Path:
    """Random weights in timm's folder format."""
    torch.manual_seed(0)
    network = timm.create_model(architecture, **model_args)
    for name, weight in network.named_parameters():
        # As timm starts them, a ViT's features hardly depend on the image.
        if architecture.startswith("vit") and name.endswith("weight") and weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
        if name == "pos_embed":
            torch.nn.init.normal_(weight)
    keep = "input_size", "fixed_input_size", "first_conv", "classifier", "mean", "std"
    config = {
        "architecture": architecture,
        "num_classes": network.num_classes,
        "model_args": model_args,
        "pretrained_cfg": {name: network.pretrained_cfg[name] for name in keep},
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), folder / "model.safetensors")
    return folder


@dataclass(frozen=True, eq=False)
class Given:
    """Rows with no manifest behind them."""

    given: Examples

    @property
    def digest(self) -> str:
        return self.given.digest

    @property
    def whole(self) -> Given:
        return self

    def __len__(self) -> int:
        return len(self.given)

    def examples(self) -> Examples:
        return self.given


def bands(folder: Path, side: int, sizes: tuple[int, int, int]) -> Selection:
    """Grey noise, with a brighter band whose place and brightness tell one of four classes."""
    path, targets = folder / f"bands-{side}-{sum(sizes)}.npy", np.arange(sum(sizes)) % 4
    pixels = np.random.default_rng(0).integers(0, 150, (len(targets), side, side, 1), np.uint8)
    for label in range(4):
        pixels[label::4, label * side // 4 : (label + 1) * side // 4] += 25 * (label + 1)
    np.save(path, pixels)
    rows, view = np.arange(len(targets)), path.with_suffix(".view")
    write_view(view, [path.stem], np.column_stack([0 * rows, rows]), 1)
    contents = np.random.default_rng([side, *sizes]).integers(0, 2**63, len(rows), np.uint64)
    everything = Examples(
        view, rows, targets, 0 * targets, contents, contents, digest_of(path.name)
    )
    splits = np.split(everything.positions, np.cumsum(sizes[:2]))
    return Selection(tuple("abcd"), *(Given(everything.take(rows)) for rows in splits))


def write_organs(folder: Path, counts: dict, suffix: str = "", side: int = 28) -> Path:
    """`counts[view letter][split]` is a list of each organ's images."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for view, splits in counts.items():
        arrays = {}
        for split, sizes in splits.items():
            labels = np.repeat(np.arange(len(sizes)), sizes).astype(np.uint8)
            arrays[f"{split}_labels"] = labels[:, None]
            arrays[f"{split}_images"] = rng.integers(0, 256, (len(labels), side, side), np.uint8)
        np.savez(folder / f"organ{view}mnist{suffix}.npz", **arrays)
    return folder
