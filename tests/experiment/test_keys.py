"""Equal work has one key, and changed work has another."""

import shutil
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from medlib import spec
from medlib.models.methods import BUILT
from medlib.recipe import Preprocessing, Recipe, StepDecay
from tests.helpers import train


def keys(study):
    return set(study.runs)


def using(study, position):
    """The keys of the runs that train, validate or test on a row of the table."""
    return {
        key
        for key, run in study.runs.items()
        for rows in (run.selection.train, run.selection.validation, run.selection.test)
        if position in rows.examples().positions
    }


def test_adding_a_seed_adds_only_that_seeds_runs(make_study):
    one, two = make_study(seeds=[42]), make_study(seeds=[7, 42])

    assert keys(one) < keys(two)
    assert {two.runs[key].seed for key in keys(two) - keys(one)} == {7}


def test_moving_renaming_and_reordering_the_data_changes_no_key(make_study, table, tmp_path):
    before = keys(make_study(sampling_percents=[50]))
    moved = shutil.move(table.parent, tmp_path / "elsewhere")
    (moved / "images").rename(moved / "pictures")
    rows = pd.read_csv(moved / "labels.csv").replace("images/", "pictures/", regex=True)
    rows.sample(frac=1, random_state=0).to_csv(moved / "labels.csv", index=False)

    assert keys(make_study(sampling_percents=[50], data=moved)) == before


@pytest.mark.parametrize("row", [0, 15, 95], ids=["training", "test", "another test"])
def test_changing_one_pixel_changes_the_runs_that_use_that_image(make_study, table, row):
    rows = pd.read_csv(table)
    rows.loc[rows.index % 16 == 1, "split"] = "val"
    rows.to_csv(table, index=False)
    before = make_study()
    touched = using(before, row)
    path = table.parent / rows.path[row]
    pixels = np.array(Image.open(path))
    pixels[0, 0] ^= 1
    Image.fromarray(pixels).save(path)

    assert 0 < len(touched) < len(before.runs)
    assert keys(before) - keys(make_study()) == touched


def test_relabelling_an_image_changes_the_runs_that_use_it(make_study, table):
    before = make_study()
    touched = using(before, 15)
    table.write_text(
        table.read_text().replace("cyst,axial,test,images/15", "mass,axial,test,images/15")
    )

    assert keys(before) - keys(make_study()) == touched


def test_weights_count_and_their_folder_does_not(make_study, tiny_resnet, tmp_path):
    copied = shutil.copytree(tiny_resnet, tmp_path / "copy")
    assert keys(make_study(backbone=copied)) == keys(make_study())

    weights = copied / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    assert keys(make_study(backbone=copied)).isdisjoint(keys(make_study()))


def test_every_setting_is_in_the_key(make_study, monkeypatch):
    run = next(iter(make_study().runs.values()))
    recipe = run.recipe
    recipes = [replace(recipe, **{item.name: "other"}) for item in fields(Recipe)]
    for name, part in ("preprocessing", Preprocessing()), ("schedule", StepDecay()):
        recipes += [replace(recipe, **{name: replace(part, **{i.name: 3})}) for i in fields(part)]
    variants = [replace(run, recipe=changed) for changed in recipes] + [
        replace(run, seed=1),
        replace(run, model=replace(run.model, method="linear")),
        replace(run, model=replace(run.model, options=(("rank", 0),))),
        replace(run, selection=replace(run.selection, classes=("a", "b", "c"))),
    ]
    assert len({run.key, *(variant.key for variant in variants)}) == 1 + len(variants)

    for name in "NUMERICS_VERSION", "DECODER_VERSION":
        before = replace(run).key
        monkeypatch.setattr(spec, name, getattr(spec, name) + 1)
        assert replace(run).key != before


def test_a_methods_version_and_the_decoders_retrain_it_on_new_features(
    make_task_job, monkeypatch, tmp_path
):
    jobs = [make_task_job("linear", augment=False)]
    train(replace(jobs[0], store=tmp_path))
    monkeypatch.setitem(BUILT, "linear", replace(BUILT["linear"], version=2))
    jobs.append(make_task_job("linear", augment=False))
    train(replace(jobs[1], store=tmp_path))
    monkeypatch.setattr(spec, "DECODER_VERSION", 0)
    train(replace(jobs[1], store=tmp_path))

    assert jobs[0].key != jobs[1].key
    assert len(list(tmp_path.glob("features/*"))) == 3


def test_a_new_option_that_is_off_changes_no_key(make_study):
    @dataclass(frozen=True)
    class LaterRecipe(Recipe):
        smoothing: float | None = None
        flip: bool = False

    run = next(iter(make_study(epochs=25).runs.values()))

    assert replace(run, recipe=LaterRecipe(precision="float32")).key == run.key
    assert replace(run, recipe=LaterRecipe(precision="float32", smoothing=0.0)).key != run.key
