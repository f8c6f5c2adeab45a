"""Inputs modelled on other tools' bug reports, where a checkout has them beside it."""

import numpy as np
import pytest
from PIL import Image

from medlib.data.pixels import PixelCache
from medlib.data.readers.sources import Source, open_dataset
from medlib.data.readers.table import Columns
from medlib.errors import InputError
from medlib.models import vit_files
from medlib.models.backbones import read_config
from medlib.recipe import Preprocessing
from medlib.squares import Squares
from medlib.workers import Here, Worker


@pytest.fixture
def cases(shared):
    if not (folder := shared.parent / "cases").is_dir():
        pytest.skip("no cases in ../shared")
    return folder


@pytest.fixture
def read(cases, cache):
    def manifest(name, side=48, label=None):
        place = cases / name / "data" if (cases / name / "data").is_dir() else cases / name
        pixels = PixelCache(cache.store, Preprocessing(side, "pad"))
        return open_dataset(Source(place, Columns(label, for_grid=False)), pixels, None)

    return manifest


def test_every_picture_is_the_expected_one(cases, read):
    pictures = sorted(cases.glob("*/expected.png"))

    assert len(pictures) >= 9
    for path in pictures:
        expected = np.asarray(Image.open(path))
        found = np.hstack(Squares(read(path.parent.name, len(expected)).pixels)[:][..., 0])
        np.testing.assert_array_equal(found, expected, err_msg=path.parent.name)


@pytest.mark.parametrize(
    ("name", "labels", "volumes"),
    [
        ("covidx_ct_3a", {"COVID-19": 1, "normal": 1, "pneumonia": 1}, 0),
        ("ids_without_suffix", {"a": 1, "b": 1}, 0),
        ("image_column_not_named_path", {"a": 1, "b": 1}, 0),
        ("key_slices_in_a_subfolder", {"bleed": 7, "clear": 1}, 1),
        ("ricord_two_manifests", {"COVID-19": 8, "negative": 8}, 2),
        ("series_uid_differs_by_slice", {"a": 8}, 1),
        ("series_without_positions", {"a": 8}, 1),
        ("vindr_other_disease", {"Cardiomegaly": 2, "Other diseases": 2}, 0),
    ],
)
def test_rows(read, name, labels, volumes):
    rows = read(name).rows

    assert rows.label.value_counts().to_dict() == labels
    assert rows.volume[rows.volume > 0].nunique() == volumes


def test_blank_flags_are_absent_and_two_echoes_refused(read):
    flags = read("flags_with_blanks", label=("Edema", "Fracture"))

    assert sorted(flags.targets.tolist()) == [[-1, 0], [0, 1], [1, 0]]
    with pytest.raises(InputError, match="several images at one position"):
        read("enhanced_mr_two_echoes")


@pytest.mark.parametrize(
    ("name", "pooling", "mean", "heads"),
    [
        ("dino_training_checkpoint/checkpoint.pth", "class token", 0.485, 1),
        ("mae_huge_heads/mae_pretrain_vit_huge.pth", "mean patch", 0.485, 16),
        ("processor_does_not_normalise/model", "class token", 0, 1),
        ("retfound_dinov2_file/RETFound_dinov2_meh.pth", "class token", 0.485, 1),
        ("retfound_green_file/retfoundgreen_statedict.pth", "mean patch", 0.5, 1),
        ("transformers_5_state_dict/tuned.pth", "class token", 0.5, 1),
    ],
)
def test_checkpoints(cases, cache, monkeypatch, name, pooling, mean, heads):
    monkeypatch.setattr(vit_files, "Worker", lambda device: Worker(Here(device)))
    config = read_config(vit_files.find_vit(str(cases / name), cache.store).folder)

    assert (config["vit"]["pooling"], config["model_args"]["num_heads"]) == (pooling, heads)
    assert config["pretrained_cfg"]["mean"][0] == mean
