"""Each measure against scikit-learn, and the threshold against its promise."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

from medlib.handover import Threshold
from medlib.validation import figures, measures
from medlib.validation.scored import Scored, numbered_order
from medlib.validation.thresholds import sensitive_threshold
from tests.helpers import manifest_of


def invented(labels, patients=None, skill=1.5, **facts):
    rows = pd.DataFrame({"label": labels, "path": [f"{n}.png" for n in range(len(labels))]})
    manifest = manifest_of(rows if patients is None else rows.assign(patient=patients))
    one_hot = np.eye(len(manifest.classes))[manifest.targets]
    logits = skill * one_hot + np.random.default_rng(0).normal(size=one_hot.shape)
    return Scored.of("invented", manifest, np.arange(len(labels)), logits, **facts)


def number(text):
    return float(text.split()[0]) / 100


def test_each_measure_is_scikit_learns_on_the_predictions():
    scored = invented(["2"] * 90 + ["9"] * 40 + ["10"] * 20)
    table, found = scored.predictions(), measures.estimates(scored)
    truth, called = table.truth.astype(int), table.label.astype(int)
    by_class = measures.by_class(scored).frame.set_index("class")

    assert found["kappa"].mean == pytest.approx(
        reference.cohen_kappa_score(truth, called, weights="quadratic")
    )
    assert found["kappa"].low < found["kappa"].mean < found["kappa"].high
    for k, name in enumerate(scored.classes):
        pair, row = (table.truth == name, table.label == name), by_class.loc[name]
        expected = {
            "sensitivity": reference.recall_score(*pair),
            "specificity": reference.recall_score(*pair, pos_label=False),
            "PPV": reference.precision_score(*pair),
            "NPV": reference.precision_score(*pair, pos_label=False),
            "AUROC": reference.roc_auc_score(pair[0], table[name]),
        }
        assert {key: number(row[key]) for key in expected} == pytest.approx(expected, abs=6e-4)
        assert measures.average_precision(scored, k).mean == pytest.approx(
            reference.average_precision_score(pair[0], table[name])
        )


@pytest.mark.parametrize(
    ("classes", "order"),
    [
        (["10", "2", "9"], ("2", "9", "10")),
        (["grade 1", "grade 2", "grade 0"], ("grade 0", "grade 1", "grade 2")),
        (["0 none", "1 mild", "2 severe"], ("0 none", "1 mild", "2 severe")),
        (["covid19", "h1n1", "sars2"], ()),
        (["mild", "none", "severe"], ()),
        (["0", "1"], ()),
        (["class_0", "class_1", "class_2"], ()),
        (["01_TUMOR", "02_STROMA", "03_MUCOSA"], ()),
    ],
)
def test_only_numbered_classes_are_taken_as_grades(classes, order):
    assert numbered_order(classes) == order


def test_repeating_each_patients_image_narrows_no_interval():
    once = invented(["0", "1", "2"] * 20, [f"p{n}" for n in range(60)])
    often = Scored.joined("again", [once] * 8)

    for name, (_, low, high) in measures.estimates(often).items():
        _, least, most = measures.estimates(once)[name]
        assert high - low > 0.85 * (most - least), name


def test_a_patient_is_scored_once_unless_their_labels_differ():
    labels = ["a"] * 80 + ["b"] * 80 + ["a", "b"]
    scored = invented(labels, [f"p{n // 8}" for n in range(162)], skill=1)
    means = pd.DataFrame(scored.logits).groupby(scored.rows.unit.to_numpy()).mean()
    truth = pd.Series(scored.targets).groupby(scored.rows.unit.to_numpy()).mean()
    right = (means.idxmax(axis=1) == truth)[truth != 0.5]
    table = measures.by_patient(scored)

    assert table.frame["count"].tolist() == [162, 20] and "1 patient." in table.caption
    assert number(table.frame.accuracy[1]) == pytest.approx(right.mean(), abs=1e-3)
    assert measures.by_patient(invented(labels)) is None


@pytest.mark.parametrize("positives", [9, 40, 300])
def test_a_threshold_meets_its_target_where_it_is_set_and_on_average_elsewhere(positives):
    rng, elsewhere = np.random.default_rng(0), []
    positive = np.arange(3 * positives) < positives
    for _ in range(400):
        evidence = np.where(
            positive, rng.uniform(0, 1, len(positive)), rng.uniform(-1, 0.5, len(positive))
        )
        cut = sensitive_threshold(evidence, positive, 0.9)
        assert (evidence[positive] > cut).mean() >= 0.9
        elsewhere.append(1 - max(cut, 0))

    assert 0.897 < np.mean(elsewhere) < 0.93


def test_under_a_threshold_the_likeliest_other_class_is_called():
    chances = np.array([[0.6, 0.25, 0.15], [0.1, 0.19, 0.71], [0.25, 0.45, 0.3]])

    def called(probability):
        rule = Threshold("b", np.log(probability / (1 - probability)), 0.9)
        return rule.applied(np.log(chances), "abc", False).argmax(axis=1).tolist()

    assert [called(0.2), called(0.5)] == [[1, 2, 1], [0, 2, 2]]


@pytest.mark.parametrize("labels", [["a", "b", "c"], ["a"] * 9 + ["b"]])
def test_a_few_images_draw_and_get_no_false_interval(labels):
    scored = invented(labels, ["p1"] * len(labels), skill=0)

    assert all(np.isnan(found.low) for found in measures.estimates(scored).values())
    assert all(draw(scored).png() for draw in (figures.curves, figures.calibration))
