"""ONNX Runtime against `predict`, for every kind of model."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import medlib
from medlib.errors import InputError
from medlib.export import write_onnx
from medlib.models.methods import BUILT, FILLED, OWN
from medlib.models.networks import build
from medlib.models.saved import SavedModel, blended
from medlib.predict import predict_with
from medlib.recipe import Preprocessing
from medlib.spec import Blend
from tests.helpers import COMMAND, CPU, ROOT, grid_rows, write_table

pytestmark = pytest.mark.slow
CNNS = {"cnn": "full", "cnn-linear": "linear", "stock": "stock"}


def check(path, predict, side, folder):
    """Returns the file's metadata."""
    pixels = np.random.default_rng(0).integers(0, 200, (7, side, side, 3), np.uint8)
    paths = [folder / f"{number}.png" for number in range(7)]
    for image, file in zip(pixels, paths, strict=True):
        Image.fromarray(image).save(file)
    expected, session = predict(paths).iloc[:, 2:], onnxruntime.InferenceSession(path)
    images = (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)
    for count in 1, 7:
        [found] = session.run(["probabilities"], {"images": images[:count]})
        np.testing.assert_allclose(found, expected[:count], atol=1e-4)
    assert expected.std().min() > 3e-4
    return {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}


@pytest.fixture
def make_model(make_task_job, tiny_resnet):
    """With every trainable weight moved off its start. No patch divides its 30 px."""

    def make(method, options=None):
        backbone = {"backbone": tiny_resnet} if method in CNNS else {}
        spec = make_task_job(CNNS.get(method, method), options, **backbone).model
        pixels = Preprocessing(28) if method == "stock" else Preprocessing(30, "pad", False, 0)
        model = build(spec, 3, pixels.input_size, 0, CPU).eval()
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
        return SavedModel(model, list("abc"), False, pixels, spec.method, {}, [])

    return make


@pytest.mark.parametrize(
    ("method", "options"),
    [(method, {}) for method in BUILT if method not in (OWN, FILLED)]  # each has its own test
    + [("gmoe", {"gate": "input", "fusion": "block"})],
)
def test_every_method_exports(make_model, tmp_path, method, options):
    model = make_model(method, options)
    write_onnx(model, tmp_path / "a.onnx")
    side = model.preprocessing.image_size

    assert model.method == method
    check(tmp_path / "a.onnx", lambda paths: predict_with(model, paths), side, tmp_path)


def test_a_blend_of_several_labels_exports(make_model, tmp_path):
    blend = Blend((0.7, 0.4), (0.1, -0.3, 0.2), (0.5,) * 3)
    model = replace(blended([make_model("cnn"), make_model("depths")], blend), multi_label=True)
    write_onnx(model, tmp_path / "a.onnx")

    assert check(tmp_path / "a.onnx", lambda p: predict_with(model, p), 30, tmp_path)["multi_label"]


def test_the_command_writes_what_a_reader_needs_and_replaces_no_other_file(
    miniature_task, tmp_path
):
    data = write_table(tmp_path / "scans", grid_rows(labels=["cyst", "mäss"]))
    aim = {"positive_label": "cyst", "target_sensitivity": 0.8, "workers": 0}
    model, path = medlib.fit(data, "linear", **miniature_task | aim), tmp_path / "new/a.onnx"
    command = [COMMAND, "export", model.save(tmp_path / "model"), path]
    done = subprocess.run(command, capture_output=True, text=True)
    facts = check(path, model.predict, 32, tmp_path)

    assert (done.returncode, done.stderr) == (0, "")
    assert facts["classes"] == ["cyst", "mäss"] and facts["preprocessing"]["fit"] == "pad"
    assert facts["threshold"]["probability"] == model.threshold.probability
    assert not any(str(place).encode() in path.read_bytes() for place in (ROOT, tmp_path))
    path.write_text("mine")
    with pytest.raises(InputError, match="not an export of medlib's"):
        model.export(path)
