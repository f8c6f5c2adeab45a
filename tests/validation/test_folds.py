"""Cross-validation: who is in which fold, and that a fold's images decide nothing for it."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics as reference

from medlib.errors import InputError
from medlib.studies import YourTask
from medlib.tasks import answer
from medlib.tasks.folds import cross_validation, sites
from tests.helpers import cached_features, grid_rows, write_table


@pytest.fixture
def make(miniature_task, tmp_path):
    def study(rows, **changes):
        folder = tmp_path / f"data {len(list(tmp_path.glob('data *')))}"
        data = rows if not isinstance(rows, pd.DataFrame) else write_table(folder, rows)
        usual = {"data": data, "workers": 0, "methods": ["linear"], "learning_rates": [0.03]}
        return YourTask(**miniature_task | usual | changes)

    return study


def patients(train=18, **options):
    rows = grid_rows(train, 2, **options).drop(columns="split")
    return rows.assign(patient=[f"p{row // 2}" for row in rows.index])


@pytest.mark.parametrize("folds", [3, "domain"])
def test_every_image_is_scored_once_and_scikit_learn_agrees(make, folds):
    rows = patients()
    study = make(rows, folds=folds)
    results = study.run()
    found, splits, scores = (
        pd.read_csv(study.out / f"{name}.csv", dtype={"fold": str})
        for name in ("predictions", "splits", "folds")
    )
    fold_of = splits.fold

    assert list(found) == ["path", "domain", "truth", "label", "cyst", "mass", "normal"]
    assert found.path.equals(splits.path) and found.truth.tolist() == rows.label.tolist()
    assert (fold_of.groupby(rows.patient).nunique() == 1).all()
    assert np.ptp(pd.crosstab(fold_of, rows.label).to_numpy()) <= 2
    for row in scores.itertuples():
        part = found[(fold_of == row.fold) | (row.fold == "all")]
        assert [row.balanced_accuracy, row.auroc] == pytest.approx(
            [
                reference.balanced_accuracy_score(part.truth, part.label),
                reference.roc_auc_score(part.truth, part.iloc[:, 4:], multi_class="ovr"),
            ]
        )
    assert f"is {100 * scores.balanced_accuracy.iloc[-1]:.1f} (" in answer.answer(results).headline
    assert (sites(results) is None) == (folds == 3)


def test_a_site_is_told_what_it_lacks_and_its_patients_train_nothing_for_it(make):
    absent = {("cyst", "b"): (0, 0), ("cyst", "c"): (0, 0)}
    rows = patients(domains="abc", sizes=absent)
    rows.loc[rows.index[-2:], "patient"] = "p0"
    study = make(rows, folds="domain")
    results = study.train()
    table, listed = cross_validation(results).frame.set_index("fold"), study.manifests[0].rows

    assert table.lacks.tolist() == ["", "cyst", "cyst", "", ""]
    assert table["not in its training"].tolist() == ["cyst", "", "", "", ""]
    assert sites(results).frame.images.sum() == len(results.tested)
    for entry in study.entries:
        read = entry.first.selection
        train, validation, test = (
            set(listed.patient[part.indices()]) for part in (read.train, read.validation, read.test)
        )
        assert not (train & validation or (train | validation) & test)


def test_frozen_features_are_computed_once_for_all_folds(make):
    study = make(patients(), folds=5)
    study.train()
    trained = {row for run in study.runs.values() for row in run.selection.train.indices()}

    assert cached_features(study.store.root) == 120 + 3 * len(trained)


def test_an_images_cached_copies_do_not_depend_on_the_cache(make, tmp_path):
    alone = make(patients(), store=tmp_path / "other")
    shared = make(alone.data[0], folds=2)

    np.testing.assert_allclose(*(s.train().tested.logits for s in (alone, shared)), atol=2e-3)


@pytest.mark.slow
def test_a_folds_own_labels_change_nothing_that_is_chosen_for_it(make):
    search = {"folds": "domain", "methods": None, "learning_rates": None, "budget": 0.004}
    aim = {"positive_label": "mass", "target_sensitivity": 0.8}
    study = make(patients(), **search | aim)
    table = pd.read_csv(study.data[0])
    axial = table.domain == "axial"
    table.loc[axial, "label"] = np.roll(table.label[axial], 14)
    table.to_csv(changed := study.data[0].with_name("changed.csv"), index=False)
    one, other = (s.train().folds["axial"] for s in (study, make(changed, **search | aim)))

    assert (one.chosen, one.scored.threshold) == (other.chosen, other.scored.threshold)
    np.testing.assert_array_equal(one.scored.logits, other.scored.logits)
    assert (one.scored.targets != other.scored.targets).any()


def test_labels_shuffled_by_patient_score_at_chance_where_a_leak_would_not(make):
    """Each patient's images look alike, so a model can learn who they are."""
    labels = np.random.default_rng(0).permutation(["a", "b"] * 24).repeat(5)
    rows = pd.DataFrame({"label": labels, "patient": np.arange(48).repeat(5)})
    study = make(rows, folds=4)
    rng = np.random.default_rng(1)

    for number, look in enumerate(rng.integers(0, 170, (48, 4, 4, 3)).repeat(5, axis=0)):
        pixels = look.repeat(7, 0).repeat(7, 1) + rng.integers(0, 80, (28, 28, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(study.data[0].parent / f"images/{number}.png")
    trained = {"folds": 4, "epochs": 60, "augment": False}
    grouped, leaky = (
        make(study.data[0], **trained, patient_column=column).train().scored
        for column in (None, "none")
    )
    _, low, high = grouped.estimate("balanced_accuracy")

    assert low < 0.5 < high < leaky.estimate("balanced_accuracy").mean


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        (patients(), {"folds": 61}, "61 folds need as many patients, and there are 60"),
        (patients(), {"folds": 1}, "a number from 2 to 100, or domain"),
        (patients(), {"folds": "site"}, "folds: 'site' is not valid"),
        (patients(), {"folds": 3, "max_test_images": 9}, "folds score every image"),
        (patients(domains="x"), {"folds": "domain"}, "needs two domains"),
        (
            patients(labels="ab", domains="xyz", sizes={("b", "z"): (0, 0)}),
            {"folds": "domain"},
            "the domain z has one class only, a",
        ),
        (patients(), {"target_sensitivity": 0.9}, "needs positive_label"),
        (patients(), {"target_sensitivity": 90, "positive_label": "mass"}, "equal to 1"),
        (
            patients(domains="x", sizes={("cyst", "x"): (1, 0)}),
            {"target_sensitivity": 0.9, "positive_label": "cyst"},
            "has no image of cyst",
        ),
        (patients(), {"grades": ["cyst", "mass"]}, "list each class once"),
    ],
)
def test_bad_input_is_refused_before_any_training(make, tmp_path, rows, changes, message):
    with pytest.raises(InputError, match=message):
        make(rows, **changes).run()

    assert not list(tmp_path.glob("store/runs/*"))


def test_auroc_leads_with_the_mean_of_the_folds_and_an_unseen_site_has_no_inside_score(make):
    rows = patients(domains="xyz")
    rows["split"] = np.where((rows.domain == "z") | (rows.index % 10 < 2), "test", "train")
    study = make(rows, folds="domain", metric="auroc", learning_rates=[1e-4])
    results = study.run()
    scores = pd.read_csv(study.out / "folds.csv").auroc

    assert f"mean AUROC (%) is {100 * scores[:3].mean():.1f} (" in answer.answer(results).headline
    assert (sites(results).frame.inside == "").tolist() == [False, False, True]
