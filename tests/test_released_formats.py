"""What a released medlib wrote, spelt out here so that no later writer can change it."""

import json

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_tensors

from medlib.predict import predict
from medlib.report import tables
from medlib.store import Store

RECORD_1 = {
    "history": [{"loss": 0.9, "validation_score": 0.75}, {"loss": 0.4, "validation_score": 0.5}],
    "kept_epoch": 1,
    "seconds": 2.5,
    "sizes": {"trainable": 7, "backbone": 4, "head": 3, "width": 2, "peak_bytes": 99},
    "provenance": {"hardware": "a CPU", "precision": "float32", "medlib": "0.1.0"},
    "diagnostics": {"gates": [[0.5, 0.25]]},
}
MODEL_1 = {
    "architecture": "resnet18",
    "num_classes": 2,
    "model_args": {"channels": [16] * 4, "layers": [1] * 4},
    "pretrained_cfg": {"num_classes": 2, "first_conv": "conv1", "classifier": "fc"},
    "label_names": ["cyst", "mass"],
    "medlib": {
        "format_version": 1,
        "method": "stock",
        "options": {},
        "backbones": ["resnet18.tv_in1k"],
        "multi_label": False,
        "preprocessing": {
            "image_size": 32,
            "fit": "stretch",
            "scale_by_maximum": True,
            "smallest_input": 32,
            "window": None,
            "views": None,
            "slices": None,
        },
    },
}


def test_a_run_of_format_1_opens_whole(tmp_path):
    logits = np.array([[2, -1], [0.5, 3]], np.float16)
    (tmp_path / "runs/ab").mkdir(parents=True)
    save_file(
        {"test_logits": logits, "test_predicted": np.array([0, 1], np.int16)},
        tmp_path / "runs/ab/abcd.safetensors",
        {"format_version": "1", "record": json.dumps(RECORD_1)},
    )
    store = Store(tmp_path)

    assert vars(store.record("abcd")).items() >= RECORD_1.items()
    np.testing.assert_allclose(store.logits("abcd"), logits)


def test_a_model_of_format_1_predicts_as_its_network_does(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("resnet18", num_classes=2, **MODEL_1["model_args"]).eval()
    save_tensors(network.state_dict(), tmp_path / "model.safetensors")
    save_tensors({}, tmp_path / "method.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(MODEL_1))
    pixels = np.random.default_rng(0).integers(0, 100, (32, 32), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "scan.png")

    image = torch.tensor(pixels / pixels.max()).float().expand(1, 3, -1, -1)
    table = predict(tmp_path, tmp_path / "scan.png")
    np.testing.assert_allclose(table[["cyst", "mass"]], network(image).softmax(1).detach(), 1e-5)


def test_a_table_of_format_1_keeps_its_text_and_its_blanks(tmp_path):
    (tmp_path / "scores.csv").write_text("label,score\n007,0.5\nNA,\n'=cyst,-1\n")
    expected = pd.DataFrame({"label": ["007", "NA", "=cyst"], "score": [0.5, np.nan, -1]})

    pd.testing.assert_frame_equal(tables.read_csv(tmp_path / "scores.csv", ["label"]), expected)
