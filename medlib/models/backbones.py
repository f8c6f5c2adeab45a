"""Find a backbone's weights and identify them, without importing torch."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from medlib.errors import InputError
from medlib.spec import Backbone, digest_of

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def find_backbone(name: str) -> Backbone:
    """`name` is a timm model, fetched on first use, or a folder in timm's format."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = folder.resolve().name
    elif len(folder.parts) > 1:
        raise InputError(f"backbone: there is no folder {folder}.")
    else:
        name = name if "." in name else _with_default_tag(name)
        _fetch(name, CONFIG)
        folder = _fetch(name, WEIGHTS).parent
    try:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        architecture = config["architecture"], config.get("model_args")
        with (folder / WEIGHTS).open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"backbone: {folder} must hold timm's {CONFIG} and {WEIGHTS} ({error})."
        ) from None
    return Backbone(digest_of(architecture, weights), name, folder.resolve())


def _fetch(name: str, filename: str) -> Path:
    try:
        # The cached copy comes first: a study needs no network, and its keys stay put.
        cached = try_to_load_from_cache(f"timm/{name}", filename)
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(f"timm/{name}", filename)
        )
    except Exception as error:
        raise InputError(
            f"backbone: could not download {name!r} ({type(error).__name__}). Check the name, or "
            f"save {CONFIG} and {WEIGHTS} from https://huggingface.co/timm/{name} in a folder "
            "and give that folder as backbone."
        ) from None


def _with_default_tag(architecture: str) -> str:
    """Ask timm which weights a bare name such as `resnet50` means, in a process of its own."""
    script = "import sys, timm; print(timm.get_pretrained_cfg(sys.argv[1]).tag)"
    answer = subprocess.run(
        [sys.executable, "-c", script, architecture], capture_output=True, text=True
    )
    if answer.returncode:
        raise InputError(
            f"backbone: {architecture!r} is neither a folder nor one of timm's pretrained models."
        )
    return f"{architecture}.{answer.stdout.split()[-1]}"
