"""Trained models on disk, whole: they need neither the store nor the network.

The folder is the first backbone in timm's format, as training left it. `second/` is the other
backbone, if there is one, and `method.safetensors` has the weights outside both.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from medlib.errors import InputError, listing
from medlib.files import publishing
from medlib.models.backbones import CONFIG, WEIGHTS, read_config, sha256
from medlib.models.classifier import Classifier
from medlib.models.methods import STOCK
from medlib.models.networks import Networks, build
from medlib.models.stock import fastest_form
from medlib.spec import Backbone, Job, ModelSpec, Preprocessing

FORMAT_VERSION = 1
OWN_WEIGHTS, SECOND = "method.safetensors", "second"
Writing = Callable[[Path], AbstractContextManager[Path]]


@dataclass(frozen=True)
class SavedModel:
    classifier: Classifier
    classes: list[str]
    multi_label: bool
    preprocessing: Preprocessing


def save_model(model: Classifier, job: Job, folder: Path) -> None:
    first, *others = model.backbones()
    for backbone in others:
        write_backbone(folder / SECOND, backbone.config, backbone.stock_state())
    write_tensors(folder / OWN_WEIGHTS, model.own_state())
    about = {
        "format_version": FORMAT_VERSION,
        "method": job.model.method,
        "options": dict(job.model.options),
        "backbones": [backbone.name for backbone in job.model.backbones],
        "multi_label": job.train.targets.ndim == 2,
        "preprocessing": asdict(job.recipe.preprocessing),
    }
    config = first.config | {"label_names": job.classes, "medlib": about}
    write_backbone(folder, config, first.stock_state())


def load_model(folder: Path, device: torch.device) -> SavedModel:
    inside = sorted(str(config.parent) for config in folder.glob(f"*/{CONFIG}"))
    if inside and not (folder / CONFIG).exists():
        raise InputError(f"{folder} is not itself a model. Choose from {listing(inside)}.")
    try:
        config = read_config(folder)
        about, classes = config["medlib"], config["label_names"]
        if about["format_version"] > FORMAT_VERSION:
            raise InputError("it was saved by a newer medlib")
        views = about["preprocessing"].get("views")
        preprocessing = Preprocessing(**about["preprocessing"] | {"views": views and tuple(views)})
        folders = [folder, folder / SECOND][: len(about["backbones"])]
        backbones = tuple(Backbone(sha256(f / WEIGHTS), f.name, f) for f in folders)
        side = preprocessing.input_size
        if about["method"] == STOCK:
            network, _ = Networks(backbones, side).stock(0)
            model: Classifier = fastest_form(network, side).to(device)
        else:
            spec = ModelSpec(backbones, about["method"], tuple(about["options"].items()))
            with torch.random.fork_rng(devices=[]):
                model = build(spec, len(classes), side, 0, device)
            own = load_file(folder / OWN_WEIGHTS)
            model.load_learned({name: own[name] for name in model.own_state()})
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder} is not a model that this medlib can open ({error}).") from None
    return SavedModel(model.eval(), classes, about["multi_label"], preprocessing)


def write_backbone(
    folder: Path, config: dict, state: dict[str, Tensor], writing: Writing = publishing
) -> None:
    write_tensors(folder / WEIGHTS, state, writing)
    with writing(folder / CONFIG) as partial:
        partial.write_text(json.dumps(config, indent=2), encoding="utf-8")


def write_tensors(
    path: Path, state: dict[str, Tensor], writing: Writing = publishing, header: dict | None = None
) -> None:
    with writing(path) as partial:
        save_file({k: value.cpu().contiguous() for k, value in state.items()}, partial, header)
