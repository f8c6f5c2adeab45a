"""A saved model elsewhere: its threshold, what it knows of its training, its card and its maps."""

import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics as reference

import medlib
from medlib.errors import InputError
from medlib.models.heat import DRAWN_SIDE, heat
from medlib.models.saved import load_model
from medlib.studies import YourTask
from tests.helpers import COMMAND, CPU, grid_rows, write_dicom, write_table

pytestmark = pytest.mark.xdist_group("handover")
AWKWARD = "<b>*a*"


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_vits, vit_store):
    """Its model is weak, so that a threshold has work to do."""
    folder = tmp_path_factory.mktemp("handover")
    rows = grid_rows(train=60, test=30, labels=[AWKWARD, "mass", "normal"])
    rows = rows.assign(patient=[f"Secret-{row // 2}" for row in rows.index])
    study = YourTask(
        data=write_table(folder / "scans", rows),
        backbone=tiny_vits["general"],
        store=vit_store.root,
        out=folder / "out",
        **{"methods": ["linear"], "image_size": 32, "epochs": 1, "learning_rates": [1e-5]},
        **{
            "positive_label": "mass",
            "target_sensitivity": 0.9,
            "workers": 0,
            "precision": "float32",
        },
    )
    study.run()
    return study


@pytest.fixture
def model(study):
    return medlib.load_model(study.out / "model")


@pytest.fixture
def rows(study):
    return medlib.load(study.data[0], store=study.store.root).rows


def test_the_threshold_is_met_on_validation_and_applied_everywhere(study, model, rows):
    validation, test = (rows[rows.split == split] for split in ("validation", "test"))
    found, scores = model.predict(test), model.evaluate(test, store=study.store.root)
    written = pd.read_csv(study.out / "predictions.csv")

    assert 0.9 <= model.evaluate(validation, store=study.store.root)["sensitivity"] < 0.95
    assert (found.label == "mass").equals(found["mass"] > model.threshold.probability)
    assert (found.label != found[model.classes].idxmax(axis=1)).any()
    assert (found.label == written.label).mean() > 0.98
    assert (
        scores["sensitivity"] == (found.label[(test.label == "mass").to_numpy()] == "mass").mean()
    )
    assert scores["accuracy"] == pytest.approx(reference.accuracy_score(test.label, found.label))


def test_evaluate_names_what_the_model_has_seen_and_what_it_does_not_know(
    study, model, rows, tmp_path, caplog
):
    trained, table = rows[rows.split == "train"].iloc[0], rows[rows.split == "test"].copy()
    copied = shutil.copy(trained.path, tmp_path / "renamed.png")
    table.loc[table.index[0], "patient"] = trained.patient.lower()
    table.loc[table.index[-3:], "label"] = "polyp"
    table.loc[-1] = [str(copied), trained.label, "axial", "somebody else", "test"]
    scores = model.evaluate(table, store=study.store.root)

    assert scores["seen_images"] == [str(copied)]
    assert scores["seen_patients"] == [trained.patient.lower()]
    assert (scores["unknown_labels"], scores["images"]) == ({"polyp": 3}, 178)
    assert all(part in caplog.text for part in ("renamed.png", "polyp (3", "176 other images"))
    with pytest.raises(InputError, match="If 'Mass' is 'mass', write it so"):
        model.evaluate(table.replace("mass", "Mass"), store=study.store.root)


def test_a_model_holds_no_path_and_no_id_and_its_card_has_the_studys_figures(
    study, model, tmp_path
):
    copy = model.save(tmp_path / "copy")
    held = b"".join(path.read_bytes() for path in copy.rglob("*.*")).lower()
    found, card = pd.read_csv(study.out / "predictions.csv"), (copy / "card.md").read_text("utf-8")
    score = reference.balanced_accuracy_score(found.truth, found.label)

    assert not re.search(rb"secret|\.png|" + re.escape(str(tmp_path.parent).encode().lower()), held)
    assert card == (study.out / "model/card.md").read_text("utf-8") and AWKWARD not in card
    assert f"balanced accuracy (%) was {100 * score:.1f} (" in card
    assert "trained on 256 images, chosen on 96, tested on 180" in card
    assert re.search(r"\| mass \| \d+ \| 32 \| 60 \|", card)
    cited = set(re.findall(r"[(;] ?([A-Z][^();]*, \d{4}\w?)", card))
    assert len(cited) == 3 and cited == set(re.findall(r"^- (.*, \d{4}\w?)\. ", card, re.M))


def test_other_kinds_of_image_are_unfamiliar_and_its_own_are_not(model, rows, tmp_path, caplog):
    own = model.predict(rows[rows.split == "test"], details=True)
    for number, colours in enumerate(np.random.default_rng(0).integers(0, 255, (20, 2, 2, 3))):
        Image.fromarray(colours.astype(np.uint8)).resize((28, 28)).save(tmp_path / f"{number}.png")

    assert own.unfamiliar.mean() <= 0.05
    assert model.predict(tmp_path, details=True).unfamiliar.all()
    assert "20 of 20 images (100%) are unfamiliar" in caplog.text
    assert "unfamiliar" not in model.predict(tmp_path)


@pytest.mark.slow
def test_the_commands_evaluate_and_draw(study, model, rows, tmp_path):
    def run(*words):
        return subprocess.run([COMMAND, *words], capture_output=True, text=True)

    rows[rows.split == "test"].to_csv(table := tmp_path / "other.csv", index=False)
    evaluate = "evaluate", study.out / "model", table, "--store", study.store.root, "--out"
    scores = json.loads(run(*evaluate, tmp_path / "out", "--json").stdout)
    found, image = pd.read_csv(tmp_path / "out/predictions.csv"), rows.path[0]
    for name in "ab":
        (tmp_path / "new" / name).mkdir(parents=True)
        shutil.copy(image, tmp_path / "new" / name)
    drawn = run(
        "predict", study.out / "model", tmp_path / "new", "--heat-maps", tmp_path / "new/maps"
    )

    assert scores["balanced_accuracy"] == pytest.approx(
        reference.balanced_accuracy_score(found.truth, found.label)
    )
    assert scores["auroc_interval"][0] < scores["auroc"] < scores["auroc_interval"][1]
    assert {path.stem for path in tmp_path.glob("out/*.png")} == {
        *("confusion", "curves", "calibration", "worst_errors")
    }
    assert "has a study's results" in run(*evaluate, study.out).stderr
    assert drawn.returncode == 0, drawn.stderr
    assert {path.parent.name for path in tmp_path.glob("new/maps/*/0.png.heat.png")} == {"a", "b"}
    assert len(model.predict(tmp_path / "new")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cnn", "vit"])
def test_a_heat_map_peaks_on_the_mark_only_if_the_model_learned_it(
    miniature_task, tiny_resnet, tmp_path, family
):
    """Every image has a black and a white patch, which stand out more than the red mark."""
    rng, side, size, corners, images = np.random.default_rng(0), 48, 11, [], []
    for number in range(500):
        images.append(pixels := rng.integers(90, 150, (side, side, 3), np.uint8))
        places = rng.integers(0, side - size, (3, 2))
        colours = [10] * 3, [250] * 3, [200, 80, 80]
        for (top, left), colour in zip(places[: 2 + number % 2], colours, strict=False):
            pixels[top : top + size, left : left + size] = colour
        corners.append(places[-1])
        (folder := tmp_path / "marks" / ("plain", "marked")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        if number >= 80:
            Image.fromarray(pixels).save(folder / f"{number}.png")
    settings = miniature_task | {"image_size": side, "epochs": 25, "workers": 0, "out": None}
    settings["learning_rates"] = [0.003]
    if family == "cnn":
        settings |= {"backbone": tiny_resnet, "learning_rates": [0.01]}
    fitted = medlib.fit(tmp_path / "marks", "full", **settings)
    model = load_model(fitted.save(tmp_path / "model"), CPU)

    def hits():
        found = []
        for pixels, corner in zip(images[1:80:2], corners[1:80:2], strict=True):
            warmth = heat(model, pixels, model.classes.index("marked"))
            peak = np.array(np.unravel_index(warmth.argmax(), warmth.shape)) * side / DRAWN_SIDE
            found.append(((corner <= peak) & (peak <= corner + size)).all())
        return np.mean(found)

    assert hits() >= 0.9
    resets = []
    for seed in range(3):
        torch.manual_seed(seed)
        for part in model.classifier.modules():
            getattr(part, "reset_parameters", lambda: None)()
        resets.append(hits())
    assert np.mean(resets) < 0.5


@pytest.mark.parametrize("method", ["full", "stock", "lora", "vpt-deep", "partial1"])
def test_a_reloaded_model_measures_familiarity_as_its_training_did(
    miniature_task, tiny_resnet, tmp_path, method
):
    table = write_table(tmp_path / "d", grid_rows(train=30))
    settings = miniature_task | ({"backbone": tiny_resnet} if method in ("full", "stock") else {})
    rows = medlib.load(table, store=settings["store"]).rows
    model = medlib.load_model(medlib.fit(table, method, **settings, workers=0).save(tmp_path / "m"))
    Image.fromarray(np.eye(28, dtype=np.uint8) * 255).save(tmp_path / "line.png")

    assert model.predict(rows[rows.split == "validation"], details=True).unfamiliar.sum() <= 1
    assert model.predict(tmp_path / "line.png", details=True).unfamiliar.item()


def test_an_edited_card_is_not_replaced(model, tmp_path):
    (model.save(tmp_path) / "card.md").write_text("With consent.")

    with pytest.raises(InputError, match=r"holds card\.md"):
        model.save(tmp_path)
    assert medlib.load_model(tmp_path).card == "With consent."


def test_any_split_and_a_really_new_grade_are_scored(miniature_task, tmp_path):
    table = write_table(tmp_path / "d", grid_rows(labels=["grade 1", "grade 2", "grade 3"]))
    model = medlib.fit(table, "linear", **miniature_task, workers=0)
    rows = medlib.load(table, store=tmp_path).rows.assign(split="external")
    scores = model.evaluate(rows.replace("grade 1", "grade 4"), store=tmp_path)

    assert (scores["images"], scores["unknown_labels"]) == (64, {"grade 4": 32})


def test_a_label_with_no_column_is_not_absent_and_an_uncertain_one_stays_so(
    miniature_task, tmp_path
):
    flags = pd.DataFrame(np.random.default_rng(0).integers(-1, 2, (80, 3)), columns=list("abc"))
    table, store = write_table(tmp_path / "d", flags), miniature_task["store"]
    model = medlib.fit(table, "linear", **miniature_task, workers=0, label_column=list("abc"))
    evaluation = model.evaluation(table, label_column=list("ab"), store=store)
    found, known = evaluation.scored.predictions(), flags[["a", "b"]].to_numpy()
    right = (found[["a", "b"]].to_numpy() > 0.5) == known

    assert evaluation.as_json()["accuracy"] == pytest.approx(right[known >= 0].mean())
    assert ["?a" in truth for truth in found.truth] == (flags.a == -1).tolist()


def test_a_patient_in_the_training_table_is_known_by_a_dicom_header(study, model, rows, tmp_path):
    patient = rows.patient[rows.split == "train"].iloc[0]
    for number, name in enumerate([patient, "someone new"]):
        write_dicom(
            tmp_path / f"mass/{number}.dcm", np.eye(9) + np.eye(9, k=number + 1), PatientID=name
        )
    scores = model.evaluate(tmp_path, store=study.store.root)

    assert scores["seen_patients"] == ["the patient of mass/0.dcm"]


def test_a_network_whose_head_reads_tiles_still_predicts(miniature_task, table):
    class Tiles(torch.nn.Linear):
        def __init__(self, classes):
            super().__init__(32, classes)

        def __call__(self, images):
            return super().__call__(images.reshape(-1, 32)).view(len(images), 96, -1).mean(1)

    data = pd.read_csv(table).assign(
        path=lambda rows: f"{table.parent}/" + rows.path, split="train"
    )
    model = medlib.fit(data, network=Tiles, **miniature_task, workers=0)

    assert model.predict(data, details=True).unfamiliar.isna().all()
