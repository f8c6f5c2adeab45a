"""Scores from invented predictions, against their definitions written out plainly."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import auc

from medlib.errors import RunError
from medlib.grid.results import summarise
from medlib.grid.scores import score_grid
from medlib.report.tables import write_csv, write_latex
from medlib.sweep.local import Tally
from tests.helpers import grid_rows, store_predictions, write_table

METRICS = ["ood_accuracy", "id_accuracy", "id_same_domain"]
PET = "cyst / pet; mass / pet"


def guess(run, targets):
    rng = np.random.default_rng(int(run.key[:8], 16))
    return np.where(rng.random(len(targets)) < 0.6, targets, rng.integers(3, size=len(targets)))


def results_of(study, predict=guess, **options):
    store_predictions(study, predict, **options)
    return study.run()


def overall(table, **values):
    return table.merge(pd.DataFrame([{"view": "(all)"} | values]))


@pytest.fixture
def study(make_study, tmp_path):
    rows = grid_rows(test=5, sizes={("cyst", "axial"): (12, 30), ("mass", "coronal"): (12, 2)})
    return make_study(
        data=write_table(tmp_path / "uneven", rows),
        seeds=[1, 2, 3],
        sampling_percents=[25, 50, 100],
    )


def test_each_row_is_a_mean_of_cell_recalls(study):
    scores = results_of(study).scores.set_index(
        ["model", "sampling_percent", "ood_level", "seed", "held_label", "held_domain"]
    )

    assert len(scores) == 2 * 3 * 2 * 3 * 6
    for (model, amount, level, seed, cell), parts in study.plan.trials.items():
        images = pd.concat(
            study.manifest.rows.loc[run.selection.test.indices()].assign(
                predicted=np.array(study.manifest.classes)[study.store.predicted(run.key)]
            )
            for [run] in parts
        )
        recall = (images.label == images.predicted).groupby([images.label, images.domain]).mean()
        held = study.manifest.cell_names(cell)
        others = recall.drop(held)
        expected = [recall[held], others.mean(), others[:, held[1]].mean()]
        assert scores.loc[model, amount.x, level, seed, *held].tolist() == pytest.approx(expected)


def test_averages_areas_and_differences_follow_from_the_rows(study):
    results = results_of(study)
    for view, metric in ("(all)", "id_accuracy"), ("(all)", "ood_accuracy"), ("axial", METRICS[2]):
        rows = results.scores.query("ood_level == 100")
        rows = rows if view == "(all)" else rows[rows.held_domain == view]
        by_seed = rows.groupby(["model", "sampling_percent", "seed"])[metric].mean().unstack()
        lead = by_seed.loc["multi-domain"] - by_seed.loc["specialized"]
        for curve, area, expected in (
            (results.accuracy, results.auc, by_seed.loc["specialized"]),
            (results.differences, results.auc_differences, lead),
        ):
            wanted = {"ood_level": 100, "model": "specialized", "view": view, "metric": metric}
            curve, area = (overall(table, **wanted) for table in (curve, area))
            np.testing.assert_allclose(curve["mean"], expected.mean(axis=1), atol=1e-5)
            np.testing.assert_allclose(curve["sd"], expected.std(axis=1), atol=1e-5)
            assert area["mean"].item() == pytest.approx(
                auc([25, 50, 100], expected.mean(axis=1)) / 75, abs=1e-5
            )


def test_perfect_models_score_one_and_might_still_err(study):
    results = results_of(study, lambda run, targets: targets)

    assert (results.auc[["mean", "high"]] == 1).all(axis=None)
    assert results.auc.low.between(0.5, 0.95).all()


def test_the_interval_is_paired(make_study, tmp_path):
    """Two models that make the same mistakes hardly differ, however uncertain each one is."""
    study = make_study(data=write_table(tmp_path / "d", grid_rows(test=20)))
    results = results_of(study, lambda run, t: (t + run.selection.test.indices() % 2) % 3)

    alone, paired = (
        overall(table, model="specialized", metric="id_accuracy").eval("high - low")
        for table in (results.auc, results.auc_differences)
    )
    assert (results.differences["mean"] == 0).all()
    assert paired.max() < alone.min() / 2


def test_seeds_that_disagree_widen_the_interval_and_cells_do_not_narrow_it(study):
    results = results_of(study, lambda run, targets: (targets + (run.seed == 1)) % 3)

    row = overall(results.auc, model="multi-domain", ood_level=0, metric="id_accuracy").iloc[0]
    assert (row["mean"], row.low, row.high) == pytest.approx((2 / 3, 0, 1), abs=1e-4)


def test_validation_and_not_test_chooses_the_learning_rate(make_study):
    results = results_of(
        make_study(learning_rates=[1e-3, 1e-2]),
        lambda run, targets: (targets + (run.recipe.learning_rate == 1e-2)) % 3,
        validation_score=lambda run: run.recipe.learning_rate,
    )

    assert (results.scores[METRICS] == 0).all(axis=None)


def test_a_failed_run_blanks_what_needs_it_and_nothing_else(study):
    complete = results_of(study)
    design = study.plan.design
    [[failed]] = study.plan.trials["multi-domain", design.amounts[0], 100, 2, 0]
    records = {key: study.store.record(key) for key in study.runs if key != failed.key}
    results = summarise("", design, score_grid(study.plan, study.store, records), complete.runs)

    assert results.scores[METRICS].isna().sum().tolist() == [1, 1, 1]
    assert results.gaps.gap.tolist() == ["a training failed"]
    blank = results.accuracy["mean"].isna()
    needs_it = "model == 'multi-domain' and x == 25 and ood_level == 100 and view != 'coronal'"
    assert blank.equals(results.accuracy.eval(needs_it))
    pd.testing.assert_frame_equal(results.accuracy[~blank], complete.accuracy[~blank])
    assert overall(results.auc_differences, ood_level=100)["mean"].isna().all()


def test_empty_cells_and_tiny_domains_are_shown_apart_and_never_scored_as_zero(
    make_study, tmp_path
):
    sizes = {("cyst", "axial"): (12, 0), ("mass", "axial"): (1, 1), ("normal", "axial"): (0, 3)}
    sizes |= {("cyst", "pet"): (1, 2), ("mass", "pet"): (0, 2), ("normal", "pet"): (0, 0)}
    rows = grid_rows(domains=["axial", "coronal", "pet"], sizes=sizes)
    study = make_study(data=write_table(tmp_path / "ragged", rows))
    pet = study.manifest.rows.domain.to_numpy() == "pet"
    results = results_of(study, lambda run, t: (t + pet[run.selection.test.indices()]) % 3)

    assert (results.accuracy.query("view != 'pet'")[["mean", "high"]] == 1).all(axis=None)
    assert results.gap_counts().fillna(-1).to_numpy().tolist() == [
        ["scored, but another model has too few images to train", "multi-domain", 4, PET, 0],
        ["the cell has no test image", "multi-domain", 4, "cyst / axial; normal / pet", -1],
        ["the cell has no test image", "specialized", 4, "cyst / axial; normal / pet", -1],
        ["too few images to train", "specialized", 4, PET, -1],
    ]
    assert "specialized on pet" in study.plan_notes()[-1]


def test_an_amount_too_small_to_train_is_left_out_of_the_area(make_study):
    study = make_study(sampling_percents=[5, 50, 100])
    results = results_of(study, lambda run, targets: targets)

    assert (results.auc[["mean", "points"]] == [1, 2]).all(axis=None)
    assert "too small to train are left out" in results.summary().caption
    assert "Sampling 5% leaves no training image" in " ".join(study.plan_notes())


@pytest.mark.parametrize(("levels", "scores"), [([0], {"ID"}), ([0, 100], {"ID", "OOD"})])
def test_a_summary_has_ood_rows_only_where_images_are_removed(make_study, levels, scores):
    results = results_of(make_study(ood_levels=levels), lambda run, targets: targets)

    assert set(results.summary().frame.score) == scores


def test_a_rate_that_died_leaves_its_search_unfinished(make_study, monkeypatch):
    study = make_study(learning_rates=[1e-3, 1e-2], ood_levels=[0])
    died = next(iter(study.runs))
    store_predictions(study, guess, skip=[died])
    outcome = Tally(failures={died: RunError("died: out of memory")})
    monkeypatch.setattr("medlib.experiment.study.run_missing", lambda *arguments: outcome)
    scores = study.run(allow_failures=True).scores

    assert scores.ood_accuracy.isna().equals(scores.model == "multi-domain")


def test_labels_stay_text_in_spreadsheets_and_latex(tmp_path):
    table = pd.DataFrame({"label": ["=1+1", "@cmd", "-1", "ER+", "[5%_$"], "score": -0.5})
    write_csv(table, tmp_path / "t.csv")
    write_latex(table, tmp_path / "t.tex")

    written = pd.read_csv(tmp_path / "t.csv")
    assert written.label.tolist() == ["'=1+1", "'@cmd", "-1", "ER+", "[5%_$"]
    assert (written.score == -0.5).all()
    assert r"{}[5\%\_\$" in (tmp_path / "t.tex").read_text()
