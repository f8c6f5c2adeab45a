"""Whatever groups images stays on one side, and `splits.csv` accounts for every input."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from medlib.data.splits import complete_splits
from medlib.errors import InputError
from medlib.studies import PatientShift, YourTask
from tests.helpers import (
    grid_rows,
    manifest_of,
    patient_rows,
    write_dicom,
    write_nifti,
    write_series,
    write_table,
)

ROWS = grid_rows(train=20, test=0).drop(columns="split")
TRIOS = pd.Series(np.arange(len(ROWS)) // 3)


@pytest.fixture
def study(miniature_task, tmp_path):
    """`your_task` on these columns beside 120 images, or on other data."""
    table = write_table(tmp_path / "d", ROWS)
    listed = pd.read_csv(table)

    def make(columns=None, **changes):
        listed.assign(**columns or {}).to_csv(table, index=False)
        return YourTask(**miniature_task | {"data": table, "methods": ["linear"]} | changes)

    return make


def sides(study):
    """Each table row's split, in the table's order."""
    return study.manifests[0].rows.sort_values("position").split.reset_index(drop=True)


def parts_none(splits, groups):
    return splits.nunique() == 3 and splits.groupby(groups).nunique().max() == 1


@pytest.mark.parametrize(
    "header",
    [
        *("lesion_id", "case_id", "participant_id", "MRN", "pid", "PatientName", "Patient #"),
        *("StudyInstanceUID", "Accession Number", "slide-ID", "Donor"),
        *("anon_patient_id", "hospital_patient_id", "Patient Ref"),
    ],
)
def test_the_usual_headers_group_the_rows(study, header):
    assert parts_none(sides(study({header: TRIOS})), TRIOS)


@pytest.mark.parametrize(
    "columns",
    [
        {"patient": "", "patient_id": TRIOS // 2},
        {"lesion_id": TRIOS, "patient_id": TRIOS // 2},
        {"patient": TRIOS, "family_id": TRIOS // 2},
        {"patient": (TRIOS // 2).astype(str).mask(ROWS.index % 3 == 0, ""), "lesion_id": TRIOS},
        {"patient": TRIOS // 2, "lesion_no": ROWS.index % 6},
    ],
    ids=["one is empty", "nested", "the later is coarser", "one has gaps", "one only counts"],
)
def test_of_several_groupings_the_coarsest_holds(study, columns):
    assert parts_none(sides(study(columns)), TRIOS // 2)


@pytest.mark.parametrize(
    "columns",
    [
        {"record_no": TRIOS},
        {"hospital_number": TRIOS},
        {"center_case_id": TRIOS},
        {"who": "D" + (100 + TRIOS).astype(str)},
        {"x": TRIOS + 0.5},
        {"case_id": TRIOS % 4},
    ],
)
def test_a_column_that_may_group_the_rows_stops_the_study_until_it_is_settled(study, columns):
    [(header, values)] = columns.items()
    with pytest.raises(InputError, match=f"{header!r} looks as if it groups.*'none'"):
        study(columns).run()

    assert parts_none(sides(study(columns, patient_column=header)), values)
    assert sides(study(columns, patient_column="none")).equals(sides(study()))


def test_ordinary_columns_are_not_taken_for_groups(study):
    rng = np.random.default_rng(0)
    columns = {
        "age": rng.integers(20, 80, 120),
        "weight": rng.integers(50, 99, 120),
        "sex": rng.choice(["f", "m"], 120),
        "image_id": [f"ISIC_{n:07}" for n in range(120)],
        "site_id": [f"S{n % 12:02}" for n in range(120)],
        "taken": pd.date_range("2020", periods=60).astype(str)[rng.integers(60, size=120)],
        "class_id": ROWS.label.factorize()[0],
        **{name: rng.integers(1, 9, 120) for name in ("tumor_grade", "SeriesNumber", "pT")},
        **{name: rng.choice(list("abcdefg"), 120) for name in ("lesion_location", "tumor_name")},
        "case": rng.choice(["case", "control"], 120),
    }

    assert sides(study(columns)).equals(sides(study()))


@pytest.mark.parametrize(
    "other", [{"visit_id": ROWS.index * 7 % 12}, {"study_id": TRIOS % 6}, {"pT": TRIOS % 5}]
)
def test_a_counter_or_a_stage_beside_the_patient_joins_nobody(study, other):
    assert study({"patient": TRIOS} | other).manifests[0].rows.group.nunique() == 40


def test_a_finer_grouping_does_not_hide_a_column_that_may_be_the_patient(study):
    with pytest.raises(InputError, match="'record_no' looks as if it groups"):
        study({"study_id": TRIOS, "record_no": TRIOS // 2}).run()


def test_none_declines_a_usual_column_too(study):
    assert sides(study({"lesion_id": TRIOS}, patient_column="none")).equals(sides(study()))


@pytest.mark.parametrize(
    "forms", [("{}", "{}.0", "{:03}"), ("P{}", "P {}", "p-{:02}"), ("A_{}", "A-{}", "a{}")]
)
def test_one_patient_in_several_spellings_is_one_and_stays_as_written(study, forms):
    names = [forms[row % 3].format(patient) for row, patient in TRIOS.items()]
    given = study({"patient": names, "split": ["test"] + ["train"] * 119})
    assert len(given.manifests[0].rows) == 118
    assert given.audits[0].leaked_patients == sorted(names[:3])

    made = study({"patient": names})
    assert parts_none(sides(made), TRIOS)
    assert set(made.manifests[0].rows.patient) == set(names)


@pytest.mark.parametrize("word", ["NA", "n/a", "Unknown", "nan", "-", "?", "#N/A", "-1"])
def test_a_word_for_no_patient_is_no_patient(study, word):
    splits = sides(study({"patient": TRIOS.astype(str).where(TRIOS < 4, word)}))

    assert splits.value_counts().to_dict() == pytest.approx(
        {"train": 72, "validation": 24, "test": 24}, abs=6
    )


def test_a_copy_holds_two_patients_on_one_side_and_nothing_is_dropped(study, tmp_path):
    for row in range(0, 120, 6):
        shutil.copy(tmp_path / f"d/images/{row}.png", tmp_path / f"d/images/{row + 3}.png")
    splits = sides(study({"patient": TRIOS}))

    assert len(splits) == 120
    assert parts_none(splits, TRIOS // 2)


def test_the_test_set_is_the_same_at_every_image_size(study, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(30):
        path = tmp_path / f"large/{'ab'[number % 2]}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16), np.uint8)).resize((1024, 1024)).save(path)
    found = [sides(study(data=tmp_path / "large", image_size=size)) for size in (112, 224, 512)]

    assert found[0].equals(found[1]) and found[0].equals(found[2])


def test_a_volumes_side_does_not_depend_on_how_it_is_cut(study, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        write_nifti(
            tmp_path / f"ct/{'ab'[number % 2]}/{number}.nii", rng.integers(99, size=[12] * 3)
        )
    found = [
        study(data=tmp_path / "ct", **cut).manifests[0].rows.groupby("path").split.first()
        for cut in ({}, {"slices": 2, "window": "brain", "views": "coronal"})
    ]

    assert found[0].equals(found[1])


@pytest.mark.parametrize("per_cell", [2, 4, 5, 20])
def test_removing_any_row_moves_almost_no_other(per_cell):
    rows = grid_rows(per_cell, 0, "abcd", "uvwxyz").drop(columns="split")

    def splits(kept):
        made = complete_splits(manifest_of(rows.loc[kept], kept + 1)).rows
        return made.split.set_axis(made.digest)

    whole = splits(rows.index)
    moved = [
        (after := splits(rows.index.drop(row))).ne(whole[after.index]).sum()
        for row in rows.index[:: per_cell // 2]
    ]
    assert max(moved) <= 4
    assert np.mean(moved) < 2


def test_a_class_of_three_groups_is_in_every_split():
    rows = grid_rows(50, 0, "ab", "xy", {("b", "x"): (1, 0), ("b", "y"): (2, 0)})
    counts = complete_splits(manifest_of(rows)).counts

    assert [of_split[1].sum() for of_split in counts.values()] == [1, 1, 1]


@pytest.mark.parametrize("header", ["split", "set"])
def test_marking_only_the_test_rows_declares_an_outside_set(study, header):
    outside = ROWS.index % 10 == 0
    splits = sides(study({header: np.where(outside, "test", "")}))

    assert (splits == "test").tolist() == outside.tolist()
    assert splits.nunique() == 3


def test_splits_csv_has_every_row_as_written_with_its_side_or_the_reason(make_study, table):
    rows = pd.read_csv(table)
    rows["path"] = rows.path.str.replace("/", "\\")
    rows["patient"] = rows.index.where(rows.index != 0, 15)
    rows.loc[1, "domain"], rows.loc[2, "domain"] = None, "pet"
    shutil.copy(table.parent / "images/14.png", table.parent / "images/3.png")
    rows.to_csv(table, index=False)
    study = make_study(only_domains=["axial", "coronal"], sampling_percents=[50], dry_run=True)
    study.cost()
    splits = pd.read_csv(study.out / "splits.csv")

    assert splits.path.tolist() == rows.path.tolist()
    assert splits.split[:4].tolist() == [
        "leak: its patient is in a later split",
        "its domain is blank",
        "of another class or domain",
        "leak: a twin is in a later split",
    ]
    assert (splits.split == "test").equals(rows.split == "test")
    pooled = max(study.runs.values(), key=lambda run: len(run.selection.train)).selection
    trained = study.manifest.rows.position[pooled.train.indices()]
    assert splits.used[splits.split == "train"].sum() == len(trained) < sum(splits.split == "train")


def test_key_slices_beside_a_volume_are_kept_and_every_file_is_accounted_for(study, tmp_path):
    rng, root = np.random.default_rng(0), tmp_path / "ct"
    for label in "bleed", "clear":
        for patient in range(6):
            place = root / label / "site" / str(patient)
            write_series(
                place,
                rng.integers(99, size=(1 + (patient == 0), 9, 9)),
                PatientID=label + str(patient),
            )
    write_dicom(root / "bleed/site/scout.dcm", np.eye(9), PatientID="bleed0")
    (root / "bleed/site/notes.txt").touch()
    (root / "read me.txt").touch()
    made = study(data=root, dry_run=True)
    made.cost()
    splits = pd.read_csv(made.out / "splits.csv").set_index("path").split

    scans = splits[splits.isin(["train", "validation", "test"])]
    assert sorted(scans.index[scans.index.str.startswith("bleed")]) == [
        "bleed/site/0",
        *(f"bleed/site/{patient}/0.dcm" for patient in range(1, 6)),
    ]
    assert set(splits.drop(scans.index).index) == {
        "bleed/site/scout.dcm",
        "bleed/site/notes.txt",
        "read me.txt",
    }


def test_a_study_of_patients_lists_each_images_role(miniature_task, tmp_path):
    data = write_table(tmp_path / "cells", patient_rows(16))
    study = PatientShift(**miniature_task, data=data, patients=12)
    study.cost()
    splits = pd.read_csv(study.out / "splits.csv")

    assert splits.split.isin(["train", "validation", "test"]).sum() == 12 * 8 == len(splits) - 32


def test_no_lesion_of_ham10000_is_on_two_sides(shared, study, tmp_path):
    rows = pd.read_csv(shared / "ham10000/labels.csv").drop(columns="split")
    rows["path"] = f"{shared}/ham10000/" + rows.path
    rows.to_csv(tmp_path / "ham.csv", index=False)
    splits = sides(study(data=tmp_path / "ham.csv"))

    assert parts_none(splits, rows.lesion_id)
    assert splits.value_counts(normalize=True).test == pytest.approx(0.2, abs=0.01)
