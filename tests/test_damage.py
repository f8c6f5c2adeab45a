"""A store with any one file damaged gives the clean run's results."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from medlib.predict import predict
from medlib.studies import YourTask
from medlib.train import loop
from tests.helpers import CPU, train, write_table

pytestmark = pytest.mark.xdist_group("damage")
KINDS = (
    *(f"pixels/*/*{end}" for end in (".npy", ".index", ".thumbnails", ".json", "0.9", ".view")),
    *("features/*/*.npy", "features/*/*.numbers", "runs/*/*", "weights/*s", "paces/*.json"),
    *("backbones/*/*s", "backbones/*/*.json", "pixels/*/*.sources", "pixels/*/*.index.seal"),
)


def cut(path):
    """An index is then still a whole number of records."""
    os.truncate(path, path.stat().st_size // 2)


def empty(path):
    os.truncate(path, 0)


def flip(path):
    content = bytearray(path.read_bytes())
    content[-3 if path.suffix != ".seal" else 0] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny_vits):
    folder = tmp_path_factory.mktemp("clean")
    settings = {"data": write_table(folder / "scans"), "backbone": str(tiny_vits["general"])}
    settings |= {"methods": ["linear"], "image_size": 32, "epochs": 2, "device": "cpu"}
    settings |= {"workers": 0, "store": folder / "store", "out": folder / "out"}
    study = YourTask(**settings)
    study.cost()
    return settings, study.run().scores, predict(study.out / "model", folder / "scans/images")


def test_the_kinds_cover_every_file_of_a_store(clean):
    store = clean[0]["store"]
    files = {p for p in store.rglob("*") if p.is_file() and p.stat().st_size}

    assert {path.suffix for path in files - {p for k in KINDS for p in store.glob(k)}} == {".seal"}


@pytest.mark.parametrize("damage", [cut, empty, flip])
def test_every_damaged_file_is_made_again_with_a_line_that_says_so(clean, tmp_path, caplog, damage):
    settings, scores, predictions = clean
    store = shutil.copytree(settings["store"], tmp_path / "store")
    for kind in KINDS:
        # One file of a cache is enough to remake it all, so the pixels' files go one at a time.
        damage(min(store.glob(kind)))
        if kind.startswith("pixels"):
            assert len(YourTask(**settings | {"store": store}).manifests[0].rows) == 96
    study = YourTask(**settings | {"store": store, "out": tmp_path / "out"})
    study.cost()
    found = study.run().scores

    pd.testing.assert_frame_equal(found.drop(columns="seconds"), scores.drop(columns="seconds"))
    pd.testing.assert_frame_equal(predict(study.out / "model", predictions.path), predictions)
    for folder in ".thumbnails", ".numbers", "paces", "The run", "model.safetensors":
        assert any(folder in line and "damaged" in line for line in caplog.messages), folder


def test_lost_weights_are_trained_again_and_the_scored_logits_stay(clean, tmp_path, caplog):
    settings, _, predictions = clean
    store = shutil.copytree(settings["store"], tmp_path / "store")
    cut(next(store.glob("weights/*s")))
    [run] = store.glob("runs/*/*")
    scored = run.read_bytes()
    YourTask(**settings | {"store": store, "out": tmp_path / "out"}).run()

    assert run.read_bytes() == scored
    assert "damaged" in caplog.text
    pd.testing.assert_frame_equal(predict(tmp_path / "out/model", predictions.path), predictions)


def test_a_run_with_a_damaged_checkpoint_starts_again(make_task_job, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("medlib.train.checkpoint.LONG_RUN_SECONDS", 0)
    job = make_task_job("adapter", epochs=3)
    expected, _ = train(job)
    job, seen = replace(job, store=tmp_path), 0
    work = loop.train(job, CPU)
    while seen <= 1.5 * len(job.train):
        seen += next(work)
    cut(next(tmp_path.glob("checkpoints/*s")))

    np.testing.assert_array_equal(train(job)[0]["test"], expected["test"])
    assert "damaged" in caplog.text
