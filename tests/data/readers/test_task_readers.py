import numpy as np
import pandas as pd
import pytest
from PIL import Image

from medlib.data.readers.decode import shrink
from medlib.data.readers.sources import Source, open_dataset
from medlib.data.readers.table import Columns
from medlib.errors import InputError
from medlib.recipe import Preprocessing
from tests.helpers import write_table


@pytest.fixture
def read(cache):
    return lambda path, label=None: open_dataset(
        Source(path, Columns(label, for_grid=False)), cache, None
    ).of_several_classes()


def tree(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), number).save(root / name, "PNG")
    return root


def listed(manifest, *columns):
    return sorted(map(tuple, manifest.rows[list(columns)].to_numpy()))


def test_class_folders_skip_what_systems_leave_in_them(tmp_path, read):
    names = "a/1.png", "a/deeper/2.JPG", "b/1.png", "b/._1.png", "b/Thumbs.db", "loose.png"
    root = tree(tmp_path / "zip/inner", *names, "__MACOSX/a/1.png", ".cache/x.png")
    manifest = read(root.parent)

    assert listed(manifest, "label", "split") == [("a", ""), ("a", ""), ("b", "")]
    assert "1 image in no class folder" in manifest.notes[0]


def test_folders_are_splits_by_their_words_and_contents(tmp_path, read):
    sets = tree(tmp_path / "d", "training_set/a/1.png", "training_set/b/1.png", "TestSet/b/1.png")
    classes = tree(tmp_path / "e", "valid/1.png", "invalid/1.png", "invalid/2.vtk")

    assert listed(read(sets), "label", "split") == [("a", "train"), ("b", "test"), ("b", "train")]
    assert read(classes).labels == ("invalid", "valid")
    assert "1 file that medlib does not read (.vtk)" in read(classes).notes[0]


def test_split_folders_give_the_splits(tmp_path, read):
    root = tree(
        tmp_path / "d", "Training/a/1.png", "Training/b/1.png", "val/a/1.png", "TEST/b/1.png"
    )

    assert listed(read(root), "label", "split") == [
        ("a", "train"), ("a", "validation"), ("b", "test"), ("b", "train")
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.png", "train/b/1.png", "masks/a/1.png"], "split folders beside masks"),
        (["train/Cyst/1.png", "test/cyst/1.png"], "class folders Cyst, cyst"),
        (["train/1.png", "test/2.png"], "no class folders in them"),
        (["a/1.png", "a/2.png"], "one class only"),
        (["1.png", "2.png"], "no class folders"),
        (["images/1.png", "masks/1.png", "meta.xlsx"], "holds meta.xlsx"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, read, names, message):
    with pytest.raises(InputError, match=message):
        read(tree(tmp_path / "d", *names))


@pytest.mark.parametrize(
    ("folder", "name", "images", "classes", "patients"),
    [
        ("malaria", "LHNCBC", 3600, 2, 200),
        ("covid_ct", "COVID-C", 746, 2, 213 + 171),
        ("brain_tumor", "Brain-Tumor", 7019, 4, 0),
        ("shoulder_implants", "shoulder_implants", 597, 4, 0),
        ("medmnist/breastmnist.npz", "BreastMNIST", 780, 2, 0),
    ],
)
def test_real_datasets_have_their_published_counts(
    shared, read, folder, name, images, classes, patients
):
    manifest = read(shared / folder)
    named = manifest.rows.patient[manifest.rows.patient != ""]

    assert (manifest.name, len(manifest.rows), len(manifest.classes)) == (name, images, classes)
    assert (named.nunique(), len(named)) == (patients, images if patients else 0)


def test_several_labels_in_one_column_or_in_several(tmp_path, read):
    rows = pd.DataFrame({"label": ["b | a", "a", "b|"], "a": [1, 1, 0], "b": ["TRUE", "0.0", "1"]})
    path = write_table(tmp_path / "d", rows)

    for manifest in read(path), read(path, ("b", "a")):
        assert manifest.classes == ("a", "b")
        assert manifest.targets[manifest.rows.position.argsort()].tolist() == [
            [1, 1],
            [1, 0],
            [0, 1],
        ]
    path.write_text(path.read_text().replace("0.0", "-1"))
    assert sorted(read(path, ("a", "b")).targets.tolist()) == [[0, 1], [1, -1], [1, 1]]
    path.write_text(path.read_text().replace("-1", "maybe"))
    with pytest.raises(InputError, match="row 3: b is 'maybe', not 1, 0 or -1"):
        read(path, ("a", "b"))


def test_a_task_keeps_images_whose_domain_is_blank(tmp_path, read):
    rows = pd.DataFrame({"label": ["a", "b"], "domain": ["", "x"]})

    assert read(write_table(tmp_path / "d", rows)).domains == ("(blank)", "x")


@pytest.mark.parametrize(("height", "filled"), [(40, 8), (1, 1)])
def test_padding_keeps_an_images_proportions(height, filled):
    square, *_ = shrink(np.full((height, 80), 255, np.uint8), Preprocessing(16, "pad"))

    assert (square[..., 0] == 255).sum(axis=0).tolist() == [filled] * 16
    assert square[0].max() == square[-1].max() == 0
