"""Each sentence of the book that states a direction, beside the recorded figures that it needs."""

import re

import pytest

from book import front
from medlib.book import claims, verdicts
from medlib.grid import recovery
from medlib.grid.plan import CORRECTED, MATCHED, POOLED, SPECIALIZED, UNLABELLED
from medlib.report.intervals import Draws
from medlib.report.results import rows_where
from medlib.tasks import checks
from tests.helpers import ROOT

FILLED = "beyond_unlabelled", *(f"beyond_unlabelled-{n}" for n in ("ham10000", "vqamed"))
EYES, NONE_LEFT = "beyond_unlabelled-macular_edema", "0% of the class"


def says(page, sentence):
    text = (ROOT / (page if "/" in page else f"notebooks/{page}.py")).read_text(encoding="utf-8")
    return sentence in " ".join(re.sub(r"^#(?= |$)|\*", "", text, flags=re.M).split())


def found(recording, table, metric, level=100, view="(all)", **where):
    """The first such row, which is of the first series."""
    rows = getattr(front.played(recording).results, table)
    return rows_where(rows, metric=metric, ood_level=level, view=view, **where).iloc[0]


def recall(recording, model, **where):
    return found(recording, "auc", "ood_accuracy", model=model, **where)["mean"]


def gain(recording, metric="domain_accuracy", leader=UNLABELLED, model=POOLED, **where):
    return found(recording, "auc_differences", metric, leader=leader, model=model, **where)


def verdict(statement):
    [claim] = (c for some in claims.CLAIMS.values() for c in some if statement in c.statement)
    return claim.judge(front.played(claim.recording).results)[1]


def leading_number(text):
    return float(text.split()[0].replace("−", "-"))


def tumours(recording, model):
    scores = front.played(recording).results.scores
    own = rows_where(scores, model=model, ood_level=100).query("held_label != 'no_tumor'")
    return own.ood_accuracy.mean()


def test_the_front_page():
    page, fair = "book/index.md", "beyond_fair_specialists"
    leads = [gain(fair, "id_accuracy", POOLED, m, level=0)["mean"] for m in (SPECIALIZED, MATCHED)]

    assert says(page, "Pooling helps a scarce class")
    assert verdict("on a cell that is scarce") == verdicts.SUPPORTED
    assert says(page, "no better than the dotted line of chance")
    assert verdict("above chance: views") != verdicts.SUPPORTED
    assert says(page, "most of the lead is only longer training")
    assert leads[1] < leads[0] / 2
    assert says(page, "Adapters are far ahead of a linear head")
    assert verdict("Adapters beat a linear") == verdicts.SUPPORTED
    assert says(page, "is no better than they are, and GMoE cannot be told from one adapter")
    assert verdict("Full fine-tuning beats") == verdicts.REFUTED
    assert verdict("GMoE-Adapter beats") == verdicts.UNDECIDED


def test_the_second_grid():
    page, skin = "medmnist_views", "medmnist_views-ham10000"
    results = front.played(skin).results
    leads = rows_where(results.auc_differences, view="(all)").set_index("metric")
    shown = leads.loc[["id_accuracy", "ood_accuracy"]]
    gone = rows_where(results.scores, model=POOLED, ood_level=100)
    by_class, chance = gone.groupby("held_label").ood_accuracy.mean(), 1 / results.class_count

    assert says(page, "ahead at every level here too, but this grid decides nothing")
    assert (shown["mean"] > 0).all()
    assert (shown.low < 0).all()
    assert gain(skin, leader=POOLED, model=SPECIALIZED).low < 0
    assert says(page, "Some cells have a single test image")
    assert (results.cells.test_images == 1).any()
    assert says(page, "recall under half of an average cell")
    assert rows_where(results.auc, view="(all)", metric="id_accuracy").high.max() < 0.5
    assert says(page, "about as much of it as a guess would. Moles (`nv`), the commonest class")
    assert recall(skin, POOLED) == pytest.approx(chance, abs=0.02)
    assert list(by_class.index[by_class > 1.5 * chance]) == ["nv"]


def test_new_patients():
    page = "patient_shift"
    means = front.played(page).results.means
    scores = means.pivot_table("score", ["images", "seen_patients"], "unseen_patients")
    gaps = scores.drop(columns=0).sub(scores[0], axis=0).stack().dropna()
    more, control = (scores.loc[images, 20].dropna() for images in ("all", "equal"))
    unseen = means.query("unseen_patients == 20")

    assert says(page, "within about two points of the same model's seen patients, and more often")
    assert gaps.abs().max() < 0.025
    assert (gaps > 0).mean() > 0.5
    assert says(page, "the paper's claim is neither confirmed nor refuted")
    assert verdict("holds up on unseen patients") == verdicts.UNDECIDED
    assert says(page, "best score is with 140 seen patients, and all five lie within a point")
    assert (more.idxmax(), len(more)) == (140, 5)
    assert more.max() - more.min() < 0.01
    assert says(page, "gains nothing from 60 patients to 140")
    assert control[140] == pytest.approx(control[60], abs=0.002)
    assert says(page, "differ by about a point, and the intervals are several times as wide")
    assert 0.005 < means.score_sd.mean() < 0.015
    assert ((unseen.high - unseen.low) > 5 * unseen.score_sd).all()
    assert says(page, "only one of the paper's six numbers of prompts")
    assert means.prompt_length.nunique() == 1


def test_what_unlabelled_images_bring_back():
    page = "beyond_unlabelled"
    lost = found(page, "auc_changes", "domain_accuracy", model=POOLED)["mean"]
    labels = recovery.worth_in_labels(front.played(page).results, "domain_accuracy")

    assert says(page, "recall nearly doubles, and the view regains about three quarters")
    assert 1.8 < recall(page, UNLABELLED) / recall(page, POOLED) < 2
    assert gain(page)["mean"] / -lost == pytest.approx(0.75, abs=0.05)
    assert says(page, "what about ten labels of the cell would do")
    assert labels in ("about 9", "about 10", "about 11")
    assert says(page, "Meningioma is under that even with its labels")
    assert recall(page, POOLED, view="meningioma", level=0) < 0.6
    assert gain(page)["mean"] < 0.07


def test_what_the_guard_adds():
    page = "beyond_unlabelled"

    def cost(recording, model):
        return -gain(recording, "id_same_domain", model, series=NONE_LEFT)["mean"]

    assert says(page, "self-training from our corrected head does as well on BRISC, and on VQA-Med")
    assert all(gain(name, model="self-training").low < 0 for name in FILLED[::2])
    assert says(page, "over twice as much on BRISC, and ruins them on the eye images")
    assert cost(page, "self-training") > 2 * cost(page, UNLABELLED)
    assert cost(EYES, "self-training") > 0.2
    assert cost(EYES, UNLABELLED) == 0
    assert says(page, "On no dataset does the guarded model then leave a domain worse off")
    assert all(gain(name, series=NONE_LEFT)["mean"] >= 0 for name in (*FILLED, EYES))
    assert says(page, "pays about 2 points of recall for nothing")
    assert cost(page, UNLABELLED) == pytest.approx(0.02, abs=0.005)


def test_a_mean_above_chance_is_owed_to_the_class_with_no_tumour():
    assert says("beyond_foundation", "The tumours together are below chance")
    assert tumours("beyond_foundation", POOLED) < 0.2 < 0.25 < recall("beyond_foundation", POOLED)
    assert says("beyond_shortcut", "the tumours together only reach about chance")
    assert tumours("beyond_shortcut", CORRECTED) == pytest.approx(0.25, abs=0.05)


def test_poolings_lead_in_distribution_is_smallest_with_the_most_data():
    leads = front.played("medmnist_views").results.differences
    leads = rows_where(leads, metric="id_accuracy", ood_level=0, view="(all)", model=SPECIALIZED)

    assert says("medmnist_views", "its lead in distribution is smallest with the most data")
    assert leads.x[leads["mean"].idxmin()] == leads.x.max()


def test_where_unlabelled_images_do_little():
    page, (_, skin, organs) = "beyond_unlabelled", FILLED
    lost = [recall(organs, UNLABELLED, view=v) for v in ("gastrointestinal", "genitourinary")]

    assert says(page, "On HAM10000 the recall nearly doubles but stays low")
    assert 1.8 * recall(skin, POOLED) < recall(skin, UNLABELLED) < 0.5
    assert says(page, "the gain for the source is within noise, and the corrected head alone")
    assert gain(skin).low < 0 < gain(skin)["mean"]
    assert gain(skin, "ood_accuracy", model=CORRECTED).high < 0
    assert says(page, "two organs stay nearly lost")
    assert max(lost) < 0.1


def test_the_stand_in_expert_is_no_better_a_backbone():
    results, leads = front.played("medvtab_tables-cached").results, {}
    for method, rows in results.means.groupby("method"):
        is_expert = rows.backbone.str.startswith("stand-in")
        sides = [results.resampled[rows.index[side]].mean() for side in (is_expert, ~is_expert)]
        leads[method] = Draws.stack(sides).lead(0, 1)

    assert says("medvtab_tables", "behind with every method, though with the linear head not")
    assert all(lead.mean < 0 for lead in leads.values())
    assert [method for method, lead in leads.items() if lead.high > 0] == ["linear"]


def test_even_cells_leave_poolings_lead_as_it_was():
    page, both = "medmnist_resampling", ("original", "uniform")
    leads = [gain(page, "id_accuracy", POOLED, SPECIALIZED, level=0, series=s) for s in both]
    whole = [found(page, "differences", "id_accuracy", 0, series=s, x=100) for s in both]

    assert says(page, "pooling leads by about 3 points both ways")
    assert [lead["mean"] for lead in leads] == pytest.approx([0.03, 0.03], abs=0.005)
    assert says(page, "With all the images, the two models cannot be told apart")
    assert all(lead.low < 0 < lead.high for lead in whole)


def test_the_outside_checks():
    page = "beyond_checks"
    results = front.played(page).results
    published = checks.beside_published(results).frame
    gaps = published.cited.astype(float) - published["measured here"].map(leading_number)
    twins = checks.worth_of_leaks(results).frame.set_index("dataset").difference

    assert says(page, "above our mean, by 1 to 6 points, and inside our interval")
    assert (round(gaps.min()), round(gaps.max())) == (1, 6)
    assert set(published["inside our interval"]) == {"yes"}
    assert says(page, "twins are worth over 5 points")
    assert leading_number(twins["Brain-Tumor"]) > 5


def test_pooling_on_frozen_features():
    page, organs = "beyond_foundation", "beyond_foundation-vqamed"
    inside = [gain(name, "id_accuracy", POOLED, SPECIALIZED, level=0) for name in (page, organs)]

    assert says(page, "the two linear heads tie. Pooling clearly pays once a cell has lost 85%")
    assert -0.02 < inside[0].low < 0 < inside[0].high < 0.02
    assert gain(page, "ood_accuracy", POOLED, SPECIALIZED, level=85).low > 0.01
    assert says(page, "starts from a higher recall")
    assert recall("beyond_unlabelled", POOLED) > recall(page, POOLED)
    assert says(page, "recalls a missing organ about as often as chance would")
    assert recall(organs, POOLED) == pytest.approx(0.1, abs=0.02)
    assert says(page, "too wide to rank the two heads in distribution")
    assert inside[1].low < -0.05 < 0.05 < inside[1].high


def test_adapters_recover_no_more_of_a_cell_than_a_linear_head():
    name = "beyond_foundation-adapters"
    linear, *others = (recall(name, POOLED, series=s) for s in ("linear", "adapter", "gmoe"))

    assert says("beyond_foundation", "neither an adapter nor GMoE recovers more of a missing cell")
    assert max(others) <= linear


def test_the_modalities_decide_nothing():
    played = front.played(page := "imageclef")
    results, whole = played.results, {"view": "(all)", "metric": ["id_accuracy", "ood_accuracy"]}
    leads = rows_where(results.auc_differences, **whole)
    curves = rows_where(results.accuracy, view="(all)", metric="id_accuracy", ood_level=0)

    assert says(page, "under a thousand images at 32 px")
    assert results.runs.train_images.max() < 1000
    assert says(page, "still improve with each step up in data")
    assert curves.groupby("model")["mean"].is_monotonic_increasing.all()
    assert says(page, "a few points ahead at every level, but half of the cells have under five")
    assert leads["mean"].between(0.02, 0.06).all()
    assert (played.manifest.counts["test"] < 5).mean() == pytest.approx(0.5, abs=0.05)
    assert says(page, "no interval tells its lead from none, or from the paper's ten")
    assert leads.low.max() < 0 < 0.1 < leads.high.min()
    assert says(page, "never showed is under chance")
    assert recall(page, POOLED) < 0.1
    assert says(page, "learn these images better")
    frozen = found("beyond_foundation-vqamed", "accuracy", "id_accuracy", 0, model=POOLED, x=50)
    assert frozen["mean"] > curves["mean"].max()


def test_only_digits_that_look_alike_keep_some_recall():
    page = "polymnist_control"
    scores = rows_where(front.played(page).results.scores, ood_level=100)
    by_digit = scores.groupby("held_label").ood_accuracy.mean()

    assert says(page, "recall collapses as the paper says, to chance or less")
    assert verdict("nothing transfers") == verdicts.SUPPORTED
    assert says(page, "4 with 9 and 3 with 8, keep the most of it, and every other digit keeps")
    assert set(by_digit.index[by_digit >= 0.1]) == {"3", "4", "8", "9"}


def test_the_correction_is_a_gain_short_of_its_target():
    page = "beyond_shortcut"

    assert says(page, "it lifts the missing cell, and the whole view a little")
    assert 0 < gain(page, leader=CORRECTED).low < gain(page, leader=CORRECTED).high < 0.03
    assert says(page, "falls short of our target, which was to double the held-out recall")
    assert 1.5 < recall(page, CORRECTED) / recall(page, POOLED) < 2


def test_the_offset_is_the_part_of_the_correction_that_works():
    page, name = "beyond_shortcut", "beyond_shortcut-development"
    whole = ["smoothed", "unsmoothed", "anchored at 0.01", "anchored at 0.03"]
    whole += ["augmented, corrected"]
    without = ["anchor alone", "balanced cells", "group DRO", "augmented"]
    added = {model: gain(name, "ood_accuracy", model)["mean"] for model in whole + without}
    doubled = [model for model in added if added[model] >= recall(name, POOLED)]

    assert says(page, "No variant meets that rule, and with two seeds none clearly helps")
    assert all(gain(name, "id_accuracy", model, level=0)["mean"] < -0.01 for model in doubled)
    assert all(gain(name, leader=model).low < 0 for model in added)
    assert says(page, "adds over 10 points of held-out recall, and none without it adds any")
    assert max(map(added.get, without)) <= 0 < 0.1 < min(map(added.get, whole))


def test_how_far_the_correction_carries_over():
    page = "beyond_shortcut"
    digits, organs = f"{page}-polymnist", f"{page}-vqamed"

    assert says(page, "On digits the pooled model already recalls most of a missing cell")
    assert recall(digits, POOLED) > 0.5
    assert says(page, "adds to that but does not clearly help the domain")
    assert gain(digits, leader=CORRECTED).low < 0 < gain(digits, "ood_accuracy", CORRECTED).low
    assert says(page, "On VQA-Med it shows no gain, and the mean recall stays under chance")
    assert max(gain(organs, m, CORRECTED).low for m in ("ood_accuracy", "domain_accuracy")) < 0
    assert recall(organs, CORRECTED) < 0.1
