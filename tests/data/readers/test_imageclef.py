import pytest

from medlib.data.readers import imageclef
from medlib.errors import InputError
from medlib.studies import ImageCLEF
from tests.helpers import CAPTION_LAYOUTS, CT, LIVER, PELVIS, STOMACH, write_captions


@pytest.fixture
def captions(tmp_path):
    return write_captions(tmp_path / "captions", "ImageCLEFmedical Caption 2022")


def test_the_real_2023_file_gives_the_protocols_counts(shared):
    [path] = (shared / "label_files/imageclef").iterdir()
    rows = imageclef.filter_concepts(path, imageclef.ORGANS, imageclef.MODALITIES).rows

    assert len(rows) == 993
    assert rows.label.value_counts()[["pelvis", "vertebral column"]].tolist() == [428, 179]
    assert rows.domain[rows.label == "pelvis"].value_counts()[["X-ray", "CT"]].tolist() == [
        176,
        205,
    ]
    assert "lung" not in set(rows.label)


@pytest.mark.parametrize("release", CAPTION_LAYOUTS)
@pytest.mark.slow
def test_each_release_trains_at_224_px(tmp_path, miniature, release):
    data = write_captions(tmp_path / "captions", release)
    small = {"sampling_percents": [100], "ood_levels": [100], "seeds": [1], "epochs": 1}
    study = ImageCLEF(**miniature | small, data=data, preset="paper", cells=[["pelvis", "CT"]])
    results = study.run()

    manifest, train = study.manifest, 8 if release == "ROCOv2" else 6
    assert (manifest.name, manifest.domains) == (release, ("CT", "PET", "X-ray"))
    assert manifest.counts["train"].tolist() == [[train, 1, train], [train, 0, train]]
    assert manifest.counts["test"].tolist() == [[8, 0, 8]] * 2
    assert results.scores.ood_accuracy.notna().tolist() == [True, True]
    assert study.preprocessing.input_size == 224


def test_what_is_left_out_is_counted(captions, miniature):
    study = ImageCLEF(**miniature, data=captions)
    notes = " ".join([*study.manifest.notes, *study.plan_notes()])

    assert "2 images with none of the organs, 2 with an organ but a blank modality, and 4" in notes
    assert "No image is kept for: vertebral column, lung," in notes
    assert "for want of a test image: 2 cells (pelvis / PET; stomach / PET)" in notes


@pytest.mark.parametrize(
    ("organs", "labels"),
    [
        (["Stomach", "liver"], ("Stomach", "liver")),
        (f"[{LIVER}, {STOMACH}]", (LIVER, STOMACH)),
        ({"bone": PELVIS, "gut": [STOMACH]}, ("bone", "gut")),
        (f"{{bone: {PELVIS}, gut: [{STOMACH}]}}", ("bone", "gut")),
    ],
)
def test_other_concepts_by_name_or_id(captions, miniature, organs, labels):
    (captions / "concepts.csv").write_text(
        f"concept\tconcept_name\n{LIVER}\tLiver\n{CT}\tCT, plain"
    )

    assert ImageCLEF(**miniature, data=captions, organs=organs).manifest.labels == labels


@pytest.mark.parametrize(
    ("organs", "message"),
    [
        (["pelvis", "stomack"], "no concept is named 'stomack'. Did you mean 'stomach'"),
        ({"a": "pelvis", "b": CT}, "'pelvis' is not a concept ID"),
        (["pelvis", PELVIS], "given under two names"),
        (["lung", "left kidney"], "No image of"),
    ],
)
def test_bad_concepts_are_refused(captions, miniature, organs, message):
    with pytest.raises(InputError, match=message):
        ImageCLEF(**miniature, data=captions, organs=organs).run()


def test_missing_data_says_how_to_register_and_what_goes_where(captions, tmp_path, miniature):
    next(captions.glob("*valid.csv")).unlink()
    (tmp_path / "empty").mkdir()
    for data in None, tmp_path / "gone", tmp_path / "empty", captions:
        with pytest.raises(InputError, match=r"(?s)Register.*concept_detection.*train/<ID>\.jpg"):
            ImageCLEF(**miniature, data=data).run()


def test_a_missing_image_is_named_with_its_row(captions, miniature):
    (captions / "valid/valid_1.jpg").unlink()

    with pytest.raises(InputError, match=r"valid\.csv, row 3: valid/valid_1\.jpg \(not found"):
        ImageCLEF(**miniature, data=captions).run()


def test_vqa_med_is_named_as_a_stand_in_and_its_blanks_counted(shared, miniature):
    manifest = ImageCLEF(**miniature, data=shared / "vqamed", modalities="CT, MR, XR").manifest
    notes = " ".join(manifest.notes)

    assert (manifest.name, manifest.shape) == ("vqamed/labels.csv", (10, 3))
    assert "389 images whose domain is blank" in notes
    assert "stand-in" in notes
