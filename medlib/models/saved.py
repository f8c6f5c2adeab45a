"""Trained models on disk, as folders that stock timm opens with `local-dir:`."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file

from medlib.models.backbones import CONFIG, WEIGHTS
from medlib.models.classifier import Classifier
from medlib.spec import Job
from medlib.store import publishing

FORMAT_VERSION = 1


def save_model(model: Classifier, job: Job, folder: Path) -> None:
    """The config is written last, so a folder that has one is complete."""
    source = job.model.backbones[0].folder
    config = json.loads((source / CONFIG).read_text(encoding="utf-8"))
    side = job.recipe.preprocessing.input_size
    head = {"num_classes": len(job.classes), "label_names": job.classes}
    # The whole image goes in unnormalised, whatever the backbone was pretrained with.
    inputs = {"input_size": [3, side, side], "crop_pct": 1.0, "mean": [0.0] * 3, "std": [1.0] * 3}
    config["pretrained_cfg"] |= head | inputs
    if config["pretrained_cfg"].get("fixed_input_size"):
        config["model_args"] = config.get("model_args", {}) | {"img_size": side}
    config["medlib"] = {
        "format_version": FORMAT_VERSION,
        "preprocessing": asdict(job.recipe.preprocessing),
    }
    with publishing(folder / WEIGHTS) as partial:
        save_file({k: v.cpu().contiguous() for k, v in model.stock_state().items()}, partial)
    with publishing(folder / CONFIG) as partial:
        partial.write_text(json.dumps(config | head, indent=2), encoding="utf-8")
