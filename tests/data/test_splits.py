import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medlib.data.splits import complete_splits, handle_leaks
from medlib.errors import InputError
from tests.helpers import grid_rows, manifest_of


def sizes(manifest):
    return {split: np.unique(counts).tolist() for split, counts in manifest.counts.items()}


def test_a_quarter_of_each_cell_becomes_validation():
    manifest = complete_splits(manifest_of(grid_rows(train=20, test=4)))

    assert sizes(manifest) == {"train": [15], "validation": [5], "test": [4]}


def test_without_a_test_split_the_given_validation_split_is_test():
    rows = grid_rows(train=20, test=3).replace("test", "validation")
    manifest = complete_splits(manifest_of(rows))

    tested = manifest.rows.position[manifest.rows.split == "test"]
    assert set(tested) == set(rows.index[rows.split == "validation"])
    assert sizes(manifest)["validation"] == [5]


def test_with_no_splits_all_three_are_made():
    manifest = complete_splits(manifest_of(grid_rows(train=20, test=0).drop(columns="split")))

    assert sizes(manifest) == {"train": [12], "validation": [4], "test": [4]}


def test_many_small_cells_still_give_their_share():
    manifest = complete_splits(manifest_of(grid_rows(2, 0, domains=list(map(str, range(20))))))

    assert manifest.counts["test"].sum(axis=1).tolist() == [8, 8, 8]
    assert manifest.counts["validation"].sum(axis=1).tolist() == [8, 8, 8]


def test_three_given_splits_are_left_alone():
    rows = grid_rows()
    rows.loc[0, "split"] = "validation"
    manifest = complete_splits(manifest_of(rows))

    assert manifest.rows.sort_values("position").split.tolist() == rows.split.tolist()


def test_a_lone_image_stays_in_training():
    manifest = complete_splits(manifest_of(grid_rows(sizes={("cyst", "axial"): (1, 0)})))

    assert manifest.counts["train"][0, 0] == 1


@given(st.integers(0, 10**6))
def test_made_splits_share_no_patient_and_ignore_row_order(seed):
    rows = grid_rows(train=20, test=0).drop(columns="split")
    rows["patient"] = np.random.default_rng(seed).integers(30, size=len(rows)).astype(str)
    made = complete_splits(manifest_of(rows)).rows
    shuffled = rows.sample(frac=1, random_state=seed)

    assert made.groupby("patient").split.nunique().max() == 1
    assert made.split.nunique() == 3
    assert complete_splits(manifest_of(shuffled, shuffled.index)).rows.split.equals(made.split)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (grid_rows(train=0), "no image whose split is 'train'"),
        (
            grid_rows(train=1, test=0, labels="ab", domains="x"),
            "too small to set a test split aside",
        ),
    ],
)
def test_splits_that_cannot_be_made_are_refused(rows, message):
    with pytest.raises(InputError, match=message):
        complete_splits(manifest_of(rows))


@pytest.fixture
def leaky():
    rows = pd.DataFrame(
        [
            ("twin of a test image", "train", "", 1),
            ("twin of a validation image", "train", "", 2),
            ("of a test patient", "train", "p", 3),
            ("clean", "train", "q", 4),
            ("twin inside training", "train", "q", 4),
            ("kept", "validation", "", 2),
            ("twin of a test image too", "validation", "", 1),
            ("test", "test", "p", 1),
            ("test twin", "test", "", 1),
        ],
        columns=["label", "split", "patient", "pixels"],
    )
    return manifest_of(rows.assign(domain="axial"), rows.pixels)


def test_dropping_leaks_removes_the_earlier_side_and_never_a_test_image(leaky):
    manifest = handle_leaks(leaky, drop=True)

    assert set(manifest.rows.label) == {
        "clean",
        "twin inside training",
        "kept",
        "test",
        "test twin",
    }
    assert "Dropped 3 training and 1 validation image " in manifest.notes[-1]


def test_kept_leaks_are_still_reported(leaky):
    manifest = handle_leaks(leaky, drop=False)

    assert len(manifest.rows) == 9
    assert "Kept 3 training" in manifest.notes[-1]
