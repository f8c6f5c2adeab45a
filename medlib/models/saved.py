"""Trained models on disk, whole: they need neither the store nor the network.

The folder is the first backbone in timm's format, as training left it. `second/` is the other
backbone, if there is one, and `method.safetensors` has the weights outside both. A blend is saved
as its first member, with a folder inside for each of the others. `card.md` describes it, and
`training.safetensors` has what it knows of its training images.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from medlib.errors import InputError, listing
from medlib.files import publishing
from medlib.handover import Handover
from medlib.ledger import MEMBERS
from medlib.models.backbones import CONFIG, WEIGHTS, read_config, sha256
from medlib.models.blended import Blended
from medlib.models.classifier import Classifier
from medlib.models.methods import OWN, STOCK, Option
from medlib.models.model_folder import FORMAT_VERSION, opening, preprocessing_of
from medlib.models.networks import Networks, build
from medlib.models.own import OwnNetwork
from medlib.models.stock import fastest_form
from medlib.own_code import OwnCode
from medlib.recipe import Preprocessing
from medlib.spec import Backbone, Blend, ModelSpec

OWN_WEIGHTS, SECOND = "method.safetensors", "second"
NEEDS_ITS_NETWORK = "it has your own network: call medlib.load_model(folder, network=function)"
Writing = Callable[[Path], AbstractContextManager[Path]]


@dataclass(frozen=True)
class SavedModel:
    classifier: Classifier
    classes: list[str]
    multi_label: bool
    preprocessing: Preprocessing
    method: str
    options: dict[str, Option]
    backbone_names: list[str]
    blend: Blend | None = None
    members: Sequence[SavedModel] = ()
    handover: Handover = field(default_factory=Handover)

    @property
    def device(self) -> torch.device:
        return next(self.classifier.parameters()).device


def blended(members: Sequence[SavedModel], blend: Blend) -> SavedModel:
    classifier = Blended([member.classifier for member in members], blend).eval()
    return replace(members[0], classifier=classifier, blend=blend, members=members)


def write_model(model: SavedModel, folder: Path) -> None:
    first, *others = model.members or [model]
    for member, name in zip(others, MEMBERS, strict=False):
        _write_one(member, folder / name, {})
    more = {"blend": asdict(model.blend)} if model.blend else {}
    if model.handover.seen:
        more["handover"] = model.handover.write(folder)
    _write_one(first, folder, more)


def _write_one(model: SavedModel, folder: Path, more: dict) -> None:
    about = {
        "format_version": FORMAT_VERSION,
        "method": model.method,
        "options": model.options,
        "backbones": model.backbone_names,
        "multi_label": model.multi_label,
        "preprocessing": asdict(model.preprocessing),
        **more,
    }
    # A user's own network has no backbone, and all its weights are outside one.
    parts = [(b.config, b.stock_state()) for b in model.classifier.backbones()] or [({}, {})]
    (config, state), *others = parts
    for other in others:
        write_backbone(folder / SECOND, *other)
    write_tensors(folder / OWN_WEIGHTS, model.classifier.own_state())
    write_backbone(folder, config | {"label_names": model.classes, "medlib": about}, state)


def load_model(folder: Path, device: torch.device, own: Callable | None = None) -> SavedModel:
    with opening(folder):
        model = _load_one(folder, device, own)
        about = read_config(folder)["medlib"]
        if stated := about.get("blend"):
            blend = Blend(**{name: tuple(values) for name, values in stated.items()})
            names = MEMBERS[: len(blend.weights) - 1]
            model = blended([model, *(_load_one(folder / name, device) for name in names)], blend)
        if stated := about.get("handover"):
            model = replace(model, handover=Handover.read(folder, stated))
        return model


def _load_one(folder: Path, device: torch.device, own: Callable | None = None) -> SavedModel:
    config = read_config(folder)
    about, classes = config["medlib"], config["label_names"]
    preprocessing = preprocessing_of(folder)
    folders = [folder, folder / SECOND][: len(about["backbones"])]
    backbones = tuple(Backbone(sha256(f / WEIGHTS), f.name, f) for f in folders)
    side = preprocessing.input_size
    method, options = about["method"], about["options"]
    if (method == OWN) != bool(own):
        raise InputError(NEEDS_ITS_NETWORK if method == OWN else "it takes no network")
    if method == STOCK:
        network, _ = Networks(backbones, side).stock(0)
        model: Classifier = fastest_form(network, side, config).to(device)
    else:
        code = OwnCode("", own) if own else None
        spec = ModelSpec(backbones, method, tuple(options.items()), network=code)
        with torch.random.fork_rng(devices=[]):
            model = build(spec, len(classes), side, 0, device)
        _load_own_state(model, load_file(folder / OWN_WEIGHTS))
    facts = classes, about["multi_label"], preprocessing, method, options, about["backbones"]
    return SavedModel(model.eval(), *facts)


def _load_own_state(model: Classifier, state: dict[str, Tensor]) -> None:
    wanted = model.own_state()
    unfit = [
        name for name in wanted if name not in state or state[name].shape != wanted[name].shape
    ]
    if isinstance(model, OwnNetwork):
        unfit += sorted(state.keys() - wanted.keys())
    if unfit:
        raise InputError(f"its weights do not fit the network at {listing(unfit, 3)}")
    model.load_learned({name: state[name] for name in wanted})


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
        save_file(
            {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in state.items()},
            partial,
            header,
        )
