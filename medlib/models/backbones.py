"""Backbones as folders in timm's format, found and identified without importing torch."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from medlib.digests import digest_of
from medlib.errors import InputError
from medlib.spec import Backbone

CONFIG, WEIGHTS = "config.json", "model.safetensors"
OPEN_CLIP_CONFIG, PROCESSOR_CONFIG = "open_clip_config.json", "preprocessor_config.json"
ALEXNET = "alexnet"
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
# DINO's code resamples positions as if the grid were a tenth of a patch larger.
AS_DINO = {"resampling": {"antialias": False, "spare_patches": 0.1}}


def find_backbone(name: str) -> Backbone:
    """`name` is a timm model, fetched on first use, or a folder in timm's format."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = folder.resolve().name
    elif len(folder.parts) > 1:
        raise InputError(f"backbone: there is no folder {folder}.")
    else:
        name = with_default_tag(name)
        fetch(f"timm/{name}", [CONFIG])
        folder = fetch(f"timm/{name}", [WEIGHTS]).parent
    try:
        config = read_config(folder)
        inputs = [config["pretrained_cfg"].get(statistic) for statistic in ("mean", "std")]
        identity = (
            config["architecture"],
            config.get("model_args"),
            inputs,
            sha256(folder / WEIGHTS),
        )
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"backbone: {folder} must hold timm's {CONFIG} and {WEIGHTS} ({error})."
        ) from None
    return Backbone(digest_of(*identity), name, folder.resolve())


def read_config(folder: Path, name: str = CONFIG) -> dict:
    return json.loads((folder / name).read_text(encoding="utf-8"))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch(repository: str, filenames: Sequence[str]) -> Path:
    """The first of these files that a Hugging Face repository has."""
    try:
        # The cached copy comes first: a study needs no network, and its keys stay put.
        cached = [try_to_load_from_cache(repository, filename) for filename in filenames]
    except ValueError:
        raise InputError(f"backbone: {repository!r} is no file, folder or model name.") from None
    if found := [path for path in cached if isinstance(path, str)]:
        return Path(found[0])
    for filename in filenames:
        try:
            return Path(hf_hub_download(repository, filename))
        except Exception as error:
            cause = type(error).__name__
    raise InputError(
        f"backbone: {repository} is no file or folder here, and could not be downloaded ({cause}). "
        f"Check the name, or save the weights and JSON files of huggingface.co/{repository} "
        "in a folder, and give that folder."
    )


def with_default_tag(name: str) -> str:
    """Ask timm which weights a bare name such as `resnet50` means, in a process of its own."""
    if "." in name:
        return name
    script = "import sys, timm; print(timm.get_pretrained_cfg(sys.argv[1]).tag)"
    answer = subprocess.run([sys.executable, "-P", "-c", script, name], capture_output=True)
    if answer.returncode:
        raise InputError(f"backbone: {name!r} is no file or folder, and none of timm's models.")
    return f"{name}.{answer.stdout.split()[-1].decode()}"
