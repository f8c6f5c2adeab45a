import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from medlib.data import twins
from medlib.data.audit import Audit, shared_images, with_twins
from medlib.data.readers import mnist, polymnist
from medlib.data.readers.sources import open_for_audit
from medlib.data.readers.table import Columns
from medlib.errors import InputError
from medlib.studies import YourGrid, YourTask
from tests.helpers import COMMAND, grid_rows, write_table

COPIES = {
    "half.png": lambda image: image.resize((image.width // 2, image.height // 2)),
    "recompressed.jpg": lambda image: image,
    "mirrored.png": ImageOps.mirror,
    "other_format.webp": lambda image: image,
    "deep.tif": lambda image: Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16),
}


@pytest.fixture
def opened(tmp_path):
    return lambda path: open_for_audit(path, Columns(for_grid=False), tmp_path / "store")


def cloud(seed):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=(96, 96)), 3)
    return Image.fromarray(((values - values.min()) / np.ptp(values) * 255).astype(np.uint8))


def save_copies(originals, folder):
    for kind, change in COPIES.items():
        (folder / kind).mkdir(parents=True)
        for number, image in enumerate(originals):
            change(image).save(folder / kind / f"{number}-{kind}", quality=50)
    return folder


@pytest.fixture
def leaky(tmp_path):
    folder = tmp_path / "scans"
    save_copies([cloud(0)], folder)
    rows = [(f"{kind}/0-{kind}", "a", "test", "") for kind in COPIES]
    images = {
        ("original.png", "a", "train", ""): cloud(0),
        ("neighbour.png", "a", "val", ""): Image.blend(cloud(0), cloud(9), 0.15),
        ("one.png", "a", "train", "007"): cloud(1),
        ("other.png", "b", "test", "007"): cloud(2),
        ("clash.png", "b", "train", "8"): cloud(1),
        ("blank.png", "b", "train", "8"): Image.new("L", (9, 9)),
    }
    for (name, *_), image in images.items():
        image.save(folder / name)
    (folder / "bad.png").write_text("no pixels")
    rows += [*images, ("bad.png", "a", "train", ""), ("gone.png", "a", "train", "")]
    pd.DataFrame(rows, columns=["path", "label", "split", "patient"]).to_csv(
        folder / "labels.csv", index=False
    )
    return folder


def test_the_command_finds_each_kind_of_fault_and_writes_nothing_to_the_data(leaky, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in [leaky, *leaky.rglob("*")]}
    command = [COMMAND, "audit", leaky, "--store", tmp_path / "s"]
    report = json.loads(
        subprocess.check_output([*command, "--json", "--picture", tmp_path / "p.png"])
    )

    assert (report["images"], report["labels"], report["patients"]) == (11, {"a": 8, "b": 3}, 2)
    assert report["leaked_images"] == sorted(f"{kind}/0-{kind}" for kind in COPIES)
    assert report["leaked_patients"] == ["007"]
    assert report["conflicting_labels"] == ["clash.png", "one.png"]
    assert (report["blank"], report["unreadable"]) == (["blank.png"], ["bad.png", "gone.png"])
    assert report["neighbours"] == [["original.png", "neighbour.png"]]
    assert Image.open(tmp_path / "p.png").width > 500
    assert "Test images with a twin in training: 5." in subprocess.check_output(command, text=True)
    assert before == {path: path.stat().st_mtime_ns for path in [leaky, *leaky.rglob("*")]}


def test_a_study_drops_the_training_side_of_an_altered_copy_by_default(miniature, tmp_path):
    table = write_table(tmp_path / "d", grid_rows())
    rows = pd.read_csv(table)
    rows.loc[1, "split"] = "val"
    rows.to_csv(table, index=False)
    cloud(0).save(table.parent / rows.path[0])
    ImageOps.mirror(cloud(0).resize((50, 50))).save(table.parent / rows.path[15])

    for leaks, gone in ("drop", {rows.path[0]}), ("keep", set()):
        manifest = YourGrid(**miniature, data=table, leaks=leaks).manifest
        assert set(rows.path) - set(manifest.rows.path) == gone
        assert not any("images/" in note for note in manifest.notes)


def test_the_blockwise_search_finds_what_comparing_all_pairs_does(cache):
    images = [np.asarray(cloud(seed).resize((32, 32))) for seed in range(1500)]
    images += [np.fliplr(image) // 2 for image in images[:300]]
    found = twins.find_twins([cache.of_arrays("clouds", lambda: images)])

    floats = np.array(images, float)
    bands = [gaussian_filter(floats, 1, axes=(1, 2)) - gaussian_filter(floats, 2, axes=(1, 2))]
    plain, mirrored = (
        b.reshape(1800, -1) / np.linalg.norm(b, axis=(1, 2))[:, None]
        for b in (bands[0], bands[0][:, :, ::-1])
    )
    expected = np.maximum(plain @ plain.T, plain @ mirrored.T) > twins.TWIN
    np.testing.assert_array_equal(
        found.group[:, None] == found.group, expected | np.eye(1800, dtype=bool)
    )


@pytest.mark.parametrize(("name", "least"), [("brain_tumor", 470), ("brisc", 100)])
def test_real_leaks_are_found(shared, opened, name, least):
    assert (Audit(opened(shared / name)).leaked.split == "test").sum() >= least


@pytest.mark.parametrize("name", ["brisc", "vqamed", "shoulder_implants"])
def test_99_percent_of_altered_real_images_are_found(shared, opened, tmp_path, name):
    paths = sorted((shared / name).rglob("*.jpg"))
    originals = [Image.open(path) for path in paths[:: len(paths) // 200][:200]]
    (tmp_path / "originals").mkdir()
    for number, image in enumerate(originals):
        image.save(tmp_path / "originals" / f"{number}.png")
    _, found = shared_images(
        opened(tmp_path / "originals"), opened(save_copies(originals, tmp_path / "copies"))
    )

    assert found.label.value_counts().min() >= 198


def test_look_alikes_are_not_twins(shared, opened, cache):
    digits = mnist.read_digits(shared / "mnist", cache.store).images
    groups = [
        opened(shared / "malaria").rows.twin,
        # Some eyes were photographed twice, but never across splits.
        opened(shared / "medmnist/retinamnist.npz").rows.drop_duplicates(["twin", "split"]).twin,
        # One handwriting on two smooth backgrounds really is a twin, and stays in one split.
        with_twins(polymnist.built_in(cache)).rows.drop_duplicates(["twin", "patient"]).twin,
        twins.find_twins([cache.of_arrays("mnist", lambda: digits)]).group,
    ]

    assert max(pd.Series(group).duplicated().mean() for group in groups) < 0.001


def test_copies_in_no_split_are_listed_and_drawn(tmp_path, miniature_task):
    table = write_table(tmp_path / "d", grid_rows().drop(columns="split"))
    shutil.copy(table.parent / "images/0.png", table.parent / "images/90.png")
    audit = Audit(open_for_audit(table, Columns(for_grid=False), tmp_path / "store"))

    assert audit.as_json()["repeated_images"] == [["images/0.png", "images/90.png"]]
    assert sorted(side.label.item() for side in audit.repeats()) == ["cyst", "normal"]
    for path in table.parent.glob("images/[1-9]*"):
        shutil.copy(table.parent / "images/0.png", path)
    with pytest.raises(InputError, match="96 images, but they are copies of 1,"):
        YourTask(**miniature_task, data=table).run()
