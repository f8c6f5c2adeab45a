"""Pretrained ViTs by name or file, in any of their usual forms, converted once into the store."""

import fnmatch
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from medlib.digests import digest_of
from medlib.errors import InputError, RunError, listing
from medlib.files import keep_if_sound
from medlib.models import backbones
from medlib.models.backbones import (
    ALEXNET,
    AS_DINO,
    CONFIG,
    HALVES,
    OPEN_CLIP_CONFIG,
    PROCESSOR_CONFIG,
    WEIGHTS,
    fetch,
    read_config,
)
from medlib.models.methods import BUILT, STOCK
from medlib.spec import Backbone
from medlib.store import Store
from medlib.workers import Worker

# Raise this when any checkpoint would convert differently.
CONVERTER_VERSION = 3
WEIGHT_FILES = (
    WEIGHTS,
    "pytorch_model.bin",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)
WEIGHT_SUFFIXES = ".safetensors", ".pth", ".pt", ".bin", ".tar", ".torch", ".ckpt"


@dataclass(frozen=True)
class Family:
    """Where a published model lives, the patterns of its bare files, and what they do not say."""

    repository: str | None
    files: str
    facts: dict[str, Any] = field(default_factory=dict)
    weights: tuple[str, ...] = WEIGHT_FILES


_MEAN_POOLED = {"global_pool": "avg"}
_CLIP = {"mean": [0.48145466, 0.4578275, 0.40821073], "std": [0.26862954, 0.26130258, 0.27577711]}
_LUNIT = {"mean": [0.70322989, 0.53606487, 0.66096631], "std": [0.21716536, 0.26081574, 0.20723464]}
FAMILIES = {
    "mae": Family("facebook/vit-mae-base", "mae_*", _MEAN_POOLED),
    "moco-v3": Family(None, "*vit-[sb]-300ep*", {"num_heads": 12}),
    "dino": Family("timm/vit_base_patch16_224.dino", "dino_vitbase* dino_deitsmall*", AS_DINO),
    "dinov2": Family("timm/vit_base_patch14_dinov2.lvd142m", "dinov2_* retfound_dinov2*", AS_DINO),
    "dinov2-small": Family("timm/vit_small_patch14_dinov2.lvd142m", "dinov2_*", AS_DINO),
    "vit-tiny": Family("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "", HALVES),
    "biomedclip": Family(
        "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224",
        "open_clip_*",
        _CLIP,
        ("open_clip_pytorch_model.bin",),
    ),
    "dinobloom": Family("1aurent/vit_base_patch14_224.dinobloom", "dinobloom*", AS_DINO),
    "rad-dino": Family(
        "microsoft/rad-dino",
        "backbone_compatible.*",
        AS_DINO | {"mean": [0.5307] * 3, "std": [0.2583] * 3},
    ),
    "phikon": Family("owkin/phikon", "phikon* ibot_vit_base_pancan*", AS_DINO),
    "lunit-dino": Family(
        "1aurent/vit_small_patch8_224.lunit_dino", "dino_vit_small_*ep200*", _LUNIT
    ),
    "retfound": Family(
        "YukunZhou/RETFound_mae_natureCFP",
        "retfound_mae* retfound_cfp* retfound_oct*",
        _MEAN_POOLED,
        ("RETFound_mae_natureCFP.pth",),
    ),
    "retfound-green": Family(None, "retfoundgreen*", _MEAN_POOLED | HALVES | {"fc_norm": False}),
    "imagenet": Family(None, ""),
}


def find_vit(name: str, store: Store) -> Backbone:
    """`name` is a family, a timm or Hugging Face model, a folder, a file or `family:file`."""
    alias, _, place = name.partition(":")
    if family := FAMILIES.get(alias.lower()) if not Path(name).exists() else None:
        if not (place := place or family.repository or ""):
            raise InputError(
                f"backbone: {alias} is on no model hub. Download it from its authors' repository, "
                f"and give it as {alias}:FILE."
            )
    else:
        place = name
    path = Path(place).expanduser()
    if path.exists():
        weights = path if path.is_file() else _weights_in(path)
        name = _local_name(path.resolve())
    elif (
        path.suffix in WEIGHT_SUFFIXES
        or path.is_absolute()
        or place[0] == "."
        or len(path.parts) > 2
    ):
        raise InputError(f"backbone: there is no file or folder {path}.")
    else:
        repository = place if "/" in place else f"timm/{backbones.with_default_tag(place)}"
        weights = _download(repository, family.weights if family else WEIGHT_FILES)
    fits = partial(fnmatch.fnmatch, weights.name.lower())
    named = (f for f in FAMILIES.values() if any(map(fits, f.files.split())))
    family = family or next(named, None)
    facts = family.facts if family else None
    if (beside := weights.with_name(f"{weights.name}.json")).is_file():
        from medlib.models.stated import stated_facts  # a bare GPU node has no pydantic

        facts = stated_facts(beside) | {k: v for k, v in (facts or {}).items() if k in AS_DINO}
    return _converted("vit", name, weights, facts, store)


def find_side_network(name: str, store: Store) -> Backbone:
    """A timm CNN, `alexnet`, or a file of torchvision's AlexNet weights."""
    path = Path(name).expanduser()
    if path.is_file() or name == ALEXNET:
        return _converted(ALEXNET, path.name, path if path.is_file() else None, {}, store)
    return backbones.find_backbone(name)


class Geometry(NamedTuple):
    width: int
    depth: int
    patch: int
    leading: int  # class and register tokens
    pooling: str


def geometry(backbone: Backbone) -> Geometry:
    return Geometry(*map(read_config(backbone.folder)["vit"].get, Geometry._fields))


def describe(backbone: Backbone) -> str:
    shape, inputs = geometry(backbone), read_config(backbone.folder)["pretrained_cfg"]
    mean, std = ("/".join(f"{value:.3f}" for value in inputs[name]) for name in ("mean", "std"))
    return (
        f"{backbone.name}: width {shape.width}, {shape.depth} blocks, {shape.patch} px "
        f"patches, pooled by {shape.pooling}, normalised with mean {mean} and deviation {std}."
    )


def _weights_in(folder: Path) -> Path:
    if found := [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]:
        return found[0]
    raise InputError(f"backbone: {folder} holds none of {listing(WEIGHT_FILES)}. Name the file.")


def _local_name(path: Path) -> str:
    """Every study saves its model as `model`, so that alone would say nothing."""
    return f"{path.parent.name}/{path.name}" if path.name == "model" else path.name


def _download(repository: str, filenames: tuple[str, ...]) -> Path:
    weights = fetch(repository, filenames)
    if weights.name.startswith("open_clip"):
        fetch(repository, [OPEN_CLIP_CONFIG])
    elif weights.name in WEIGHT_FILES and "model_type" in read_config(
        fetch(repository, [CONFIG]).parent
    ):
        fetch(repository, [PROCESSOR_CONFIG])
    return weights


def _configs(weights: Path) -> dict[str, dict]:
    """The JSON files that belong with a standard weights file."""
    names = (CONFIG, OPEN_CLIP_CONFIG, PROCESSOR_CONFIG) if weights.name in WEIGHT_FILES else ()
    folder = weights.parent
    try:
        configs = {name: read_config(folder, name) for name in names if (folder / name).is_file()}
    except ValueError as error:
        raise InputError(f"backbone: a JSON file in {folder} is damaged ({error}).") from None
    method = configs.get(CONFIG, {}).get("medlib", {}).get("method", STOCK)
    if method != STOCK and not BUILT[method].in_place:
        raise InputError(
            f"backbone: {folder} was adapted with {method}, which learns outside the ViT, so as a "
            "backbone it would lose its training. Tune it with full, partial1, bias or lora."
        )
    return configs


def _converted(
    kind: str, name: str, weights: Path | None, facts: dict | None, store: Store
) -> Backbone:
    configs = _configs(weights) if weights else {}
    digest = digest_of(CONVERTER_VERSION, weights and backbones.sha256(weights), configs, facts)
    folder = store.folder("backbones") / digest
    with store.lock(digest):
        if not keep_if_sound(folder / WEIGHTS, folder / CONFIG):
            request = {"weights": weights and str(weights), "configs": configs, "facts": facts}
            try:
                with Worker("cpu") as worker:
                    worker.ask("convert", kind, folder, request)
            except RunError as reason:
                raise InputError(f"backbone: {name} cannot be used. {reason}") from None
    return Backbone(digest, name, folder)
