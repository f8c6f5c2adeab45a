"""Filling empty cells: the geometry and its guard on invented points, then through the studies."""

import logging
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import chi2_contingency

import medlib
from medlib.errors import InputError
from medlib.grid import answer, recovery
from medlib.grid.plan import ADDITIVE, POOLED, UNLABELLED
from medlib.models.methods.filled import MOVED, PREDICTED, UNFILLED
from medlib.predict import predict
from medlib.recipe import Filling
from medlib.studies import BeyondUnlabelled, YourGrid
from medlib.train import filling
from medlib.train.cell_means import Cells, Sample, excess, whitening
from tests.helpers import LABELS, grid_rows, train

AXES = 24


class World:
    """Three domains of four classes, additive up to `interaction`. Cell (0, 0) has no label."""

    def __init__(self, seed, interaction=0.4):
        self.random = random = np.random.default_rng(seed)
        self.means = random.normal(0, 1, (3, 1, AXES)) + random.normal(0, 0.7, (4, AXES))
        self.means += random.normal(0, interaction, self.means.shape)
        self.counts = np.full((3, 4), 60)
        self.counts[0, 0] = 0

    def sample(self, counts, copies=1):
        """A patient has `copies` images, nearly alike."""
        domains, targets = np.divmod(np.repeat(np.arange(12), np.ravel(counts)), 4)
        points = self.means[domains, targets] + self.random.normal(size=(len(targets), AXES))
        logits = -(((points[:, None] - self.means[domains]) ** 2).sum(axis=2))
        columns = points, logits, targets, domains, np.arange(len(targets))
        return Sample(*(torch.tensor(column.repeat(copies, axis=0)) for column in columns))

    def domains(self, unlabelled, copies=1):
        training, checks = self.sample(self.counts), self.sample(self.counts)
        cells = Cells.of(training, torch.Size((3, 4)), Filling())
        return filling.Domain.each(cells, training, checks, self.sample([unlabelled] * 3, copies))


def test_the_additive_fit_is_weighted_least_squares():
    world = World(0)
    world.counts = world.random.integers(1, 40, (3, 4)) * (world.counts > 0)
    cells = world.domains([0] * 4)[0].cells
    design = np.hstack([np.eye(3).repeat(4, axis=0), np.tile(np.eye(4), (3, 1))])
    root = np.sqrt(world.counts / (world.counts + 10)).reshape(-1, 1)
    vectors = np.linalg.lstsq(root * design, root * cells.means.flatten(0, 1).numpy())[0]

    np.testing.assert_allclose(cells.additive.flatten(0, 1), design @ vectors, atol=1e-8)


def test_only_a_cell_that_labelled_cells_link_can_be_filled():
    counts = torch.tensor([[9, 9, 0, 0, 0], [0, 9, 9, 0, 0], [0, 0, 0, 9, 0], [0] * 5]).double()
    cells = Cells(counts, torch.zeros(4, 5, 2).double(), Filling())

    assert cells.is_fillable.nonzero().tolist() == [[0, 2], [1, 0]]


def test_whitened_cells_are_unit_spheres():
    random, cells = torch.Generator().manual_seed(0), torch.arange(3000) % 3
    features = torch.randn(3000, 8, generator=random) @ torch.randn(8, 8, generator=random)
    features += 5 * cells[:, None]
    centre, axes = whitening(features, cells, Filling(shrinkage=0))
    points = ((features - centre) @ axes)[cells == 1]

    np.testing.assert_allclose(points[:, :8].T.cov(), np.eye(8), atol=0.12)
    assert not points[:, 8:].any()


def test_the_evidence_for_a_cluster_is_mantel_and_haenszels():
    def side(taken, count):
        return torch.zeros(count), torch.arange(count) < taken

    _, evidence, purity = excess(side(30, 100), side(4, 80))
    chi_squared = chi2_contingency([[30, 70], [4, 76]], correction=False).statistic

    assert evidence**2 == pytest.approx(chi_squared * 179 / 180)
    assert purity == pytest.approx(1 - 70 * 4.5 / 76.5 / 30)


@pytest.mark.parametrize("seed", range(5))
def test_a_cluster_moves_the_mean_nearer_to_the_truth(seed):
    world = World(seed)
    domain = world.domains([60] * 4)[0]
    fill, truth = domain.fill(None), torch.tensor(world.means[0, 0])

    assert fill.steps.tolist() == [MOVED] + [UNFILLED] * 3
    assert (fill.rules[MOVED].weights[0] - truth).norm() < 0.5 * (
        domain.cells.additive[0, 0] - truth
    ).norm()


@pytest.mark.parametrize(
    ("unlabelled", "copies"), [([0, 60, 60, 60], 1), ([0, 200, 5, 5], 1), ([0, 8, 8, 8], 10)]
)
def test_no_cluster_is_found_where_the_class_is_absent(unlabelled, copies):
    """Whatever the mix of the other classes, and though a patient's images form clusters."""
    steps = [World(seed).domains(unlabelled, copies)[0].fill(1.0).steps[0] for seed in range(40)]

    assert steps.count(PREDICTED) >= 39


@pytest.mark.parametrize(("interaction", "is_trusted"), [(0.2, True), (20, False)])
def test_the_rehearsal_trusts_only_a_grid_that_is_additive(interaction, is_trusted):
    domains = World(0, interaction).domains([0] * 4)

    assert (filling.rehearsed_offset(filling.rehearsals(domains)) is not None) == is_trusted


@pytest.mark.parametrize("seed", range(5))
def test_a_predicted_cell_costs_no_more_than_its_limit(seed):
    domain = World(seed).domains([0] * 4)[0]
    fill = domain.fill(100.0)
    _, cost = domain.outcome(fill.rules[PREDICTED], 0, fill.offsets[:1])

    assert 0.01 < cost <= Filling().predicted_cost


def tinted_table(folder, rows, name="labels.csv", seed=0):
    """A class is a colour and a site a brightness, which even a random network keeps apart."""
    random, paths = np.random.default_rng(seed), [f"{name[:3]}{n}.png" for n in range(len(rows))]
    folder.mkdir(exist_ok=True)
    for path, row in zip(paths, rows.itertuples(), strict=True):
        colour = 40 + 40 * np.eye(3)[LABELS.index(row.label)] + 45 * "abcz".index(row.domain)
        pixels = colour + random.integers(-30, 30, (8, 8, 1)) + random.integers(-4, 4, 3)
        Image.fromarray(pixels.astype(np.uint8)).resize((32, 32)).save(folder / path)
    rows.assign(path=paths).to_csv(folder / name, index=False)
    return folder / name


@pytest.fixture
def frozen(miniature_task):
    return {k: v for k, v in miniature_task.items() if k not in ("epochs", "medical_backbone")}


@pytest.fixture
def sites(tmp_path):
    """The site `a` has labels of cysts in its test split alone. Then its unlabelled images."""
    rows = grid_rows(48, 12, domains="abc", sizes={("cyst", "a"): (0, 12)})
    others = grid_rows(25, 0, domains="a").drop(columns="split")
    folder = tmp_path / "scans"
    return tinted_table(folder, rows), tinted_table(folder, others, "others.csv", 1)


def test_hidden_labels_are_of_whole_training_patients_and_reach_no_model(frozen, tmp_path):
    rows = grid_rows(48, 12, domains="abc").assign(patient=lambda rows: rows.index // 3)
    data = tinted_table(tmp_path / "scans", rows)
    study = BeyondUnlabelled(**frozen, data=data, preset="laptop", cells=[["cyst", "a"]])
    manifest, pools = study.manifest, set()
    for (model, amount, level, _, cell), [[run]] in study.plan.trials.items():
        rows = run.selection
        held = (manifest.cells[rows.train.indices()] == cell).sum()
        assert not level or held == (3 if model == "3 labels" else held * ("labels" in model))
        if rows.unlabelled is not None:
            hidden = rows.unlabelled.indices()
            assert (run.job().unlabelled.targets == -1).all()
            assert set(manifest.rows.split[hidden]) == {"train"}
            assert not np.isin(manifest.units[hidden], manifest.units[rows.train.indices()]).any()
            if level and not amount.unlabelled_percent:
                assert cell not in manifest.cells[hidden]
            pools |= set() if level else {rows.unlabelled.digest}

    assert len(pools) == len(study.seeds) == 3


def test_the_study_recovers_a_cell_and_reports_its_guard(frozen, tmp_path):
    data = tinted_table(tmp_path / "scans", grid_rows(90, 12, domains="abc"))
    chosen = {"cells": [["cyst", "a"]], "seeds": [1], "unlabelled_percents": [0, 100]}
    results = BeyondUnlabelled(**frozen, data=data, preset="laptop", workers=0, **chosen).run()
    scores = results.scores.query("ood_level == 100").set_index(["model", "unlabelled_percent"])
    steps = results.guard.query("model == @UNLABELLED").set_index("series").step
    table = recovery.models(results).frame.set_index("model")

    assert scores.ood_accuracy[UNLABELLED, 100] > 0.9
    assert scores.id_same_domain[UNLABELLED, 0] > 0.9
    assert [step == "moved" for step in steps[["100% of the class", "0% of the class"]]] == [1, 0]
    assert table["Held-out recall"][POOLED].startswith(
        f"{100 * scores.ood_accuracy[POOLED, 0]:.1f}"
    )
    assert (
        results.scores.query("ood_level == 0").groupby("model").id_accuracy.nunique() == 1
    ).all()


def test_with_no_empty_cell_the_model_is_the_pooled_head(frozen, tmp_path):
    data = tinted_table(tmp_path / "scans", grid_rows(12, 4, domains="ab"))
    study = BeyondUnlabelled(**frozen, data=data, ood_levels=[0], models=[POOLED, ADDITIVE])
    pooled, filled = (train(run.job())[0]["test"] for run in study.runs.values())

    np.testing.assert_array_equal(pooled, filled)


def test_your_grid_saves_the_filled_model_and_says_what_it_did(frozen, sites, tmp_path, caplog):
    data, others = sites
    small = {"sampling_percents": [100], "ood_levels": [0], "workers": 0}
    study = YourGrid(**frozen, data=data, unlabelled=others, **small)
    results = study.run()
    text = str(answer.answer(results, study.recommendation, study.filled))
    first = pd.read_csv(study.out / "label_first.csv").merge(pd.read_csv(others))
    tested = pd.read_csv(data).query("split == 'test'")
    tested.to_csv(listed := data.with_name("new.csv"), index=False)
    given = predict(study.out / "model", listed)
    assert "inferred" not in caplog.text
    tested.path.to_csv(listed, index=False)
    inferred = predict(study.out / "model", listed, details=True)

    assert f"use the {UNLABELLED} model" in text
    assert "cyst / a is filled from a cluster" in text
    assert "In a rehearsal" in text
    assert first.label.tolist() == first.likely_label.tolist() == ["cyst"] * 10
    assert (given.label == tested.label.to_numpy())[tested.domain.to_numpy() == "a"].mean() > 0.9
    assert (inferred.domain == tested.domain.to_numpy()).mean() > 0.9
    assert "inferred that of 108 images" in caplog.text
    assert "others.csv" not in (study.out / "study.json").read_text()
    assert "No label taught it cyst in a" in (study.out / "model/card.md").read_text()


def test_a_fitted_model_answers_by_the_domain_that_it_is_given(frozen, sites, tmp_path, caplog):
    data, others = sites
    for table in sites:
        rows = pd.read_csv(table).rename(columns={"domain": "site"})
        rows.assign(domain="b").to_csv(table, index=False)
    frozen = {k: v for k, v in frozen.items() if k != "out"} | {"workers": 0}
    loaded = medlib.load(data, domain_column="site", **frozen)
    fitted = medlib.fit(loaded, unlabelled=others)
    model = medlib.load_model(fitted.save(tmp_path / "model"))
    cysts = loaded.rows.query("label == 'cyst' and domain == 'a'")
    answers = {site: model.predict(cysts.assign(site=site)) for site in ("a", "b", "A")}
    with caplog.at_level(logging.WARNING):
        scores = model.evaluate(data, store=frozen["store"])
    assert "inferred" not in caplog.text
    inferred = model.predict(cysts.assign(domain="new"))
    images = np.stack([np.asarray(Image.open(path), np.float32) / 255 for path in cysts.path])
    session = onnxruntime.InferenceSession(model.export(tmp_path / "model.onnx"))
    [exported] = session.run(None, {"images": images.transpose(0, 3, 1, 2)})

    assert len(fitted.label_first) == 10
    assert (answers["a"].cyst > answers["b"].cyst).all()
    assert answers["a"].equals(answers["A"])
    assert scores["balanced_accuracy"] > 0.9
    assert model.evaluation(data, store=frozen["store"]).scored.rows.answered_in.nunique() == 3
    assert "does not know the domain new" in caplog.text
    np.testing.assert_allclose(exported, inferred[list(LABELS)], atol=1e-3)


def test_unlabelled_images_that_would_leak_are_left_out(frozen, tmp_path):
    rows = grid_rows(12, 4, domains="ab").assign(patient=lambda rows: rows.index.map("p{}".format))
    data = tinted_table(tmp_path / "scans", rows)
    labelled, patient = pd.read_csv(data), rows.patient[rows.split == "test"].iloc[0]
    new = pd.DataFrame(
        {"label": "cyst", "domain": [*"aaz"], "patient": ["q", patient.upper(), "r"]}
    )
    new = pd.read_csv(tinted_table(data.parent, new, "others.csv", 1))
    others = pd.concat([new, labelled[labelled.split == "test"][-1:].assign(patient="s")])
    others[["path", "domain", "patient"]].to_csv(data.with_name("others.csv"), index=False)
    pool = YourGrid(**frozen, data=data, unlabelled=data.with_name("others.csv")).supply.rows

    assert pool.manifest.rows.path.tolist() == ["oth0.png"]


def test_a_key_covers_the_unlabelled_images_and_not_their_labels(frozen, sites):
    data, others = sites
    rows = pd.read_csv(others).assign(path=lambda rows: f"{data.parent}/" + rows.path)

    def run_of(table):
        small = {"sampling_percents": [100], "ood_levels": [0], "models": [UNLABELLED]}
        [run] = YourGrid(**frozen, data=data, unlabelled=table, **small).runs.values()
        return run

    usual = run_of(others)
    changed = rows[1:], rows.assign(domain="b"), rows.assign(patient=rows.index // 2)
    guarded = replace(usual, recipe=replace(usual.recipe, filling=Filling(least_purity=0)))

    assert run_of(rows[::-1].assign(label="mass")).key == usual.key
    assert len({usual.key, guarded.key, *(run_of(table).key for table in changed)}) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unlabelled": "nowhere.csv"}, "nowhere.csv is no table"),
        ({"unlabelled": None, "models": [UNLABELLED]}, "needs unlabelled"),
        ({"methods": ["lora"]}, "leave methods unset"),
        ({"augment": abs}, "augment must be true or false"),
        ({"domain": "A"}, "no domain 'A'. Did you mean 'a'"),
        ({"domain": ""}, "lists no image with a domain"),
    ],
)
def test_bad_unlabelled_input_is_named(frozen, sites, changes, message):
    data, others = sites
    pd.read_csv(others).assign(domain=changes.pop("domain", "a")).to_csv(others, index=False)

    with pytest.raises(InputError, match=message):
        YourGrid(**frozen | {"data": data, "unlabelled": others} | changes).cost()


@pytest.mark.parametrize("kept", [["lesion_id"], []])
def test_a_test_lesion_is_known_by_any_id_column_that_both_tables_have(frozen, tmp_path, kept):
    rows = grid_rows(12, 4, domains="ab")
    rows = rows.assign(who=rows.index // 2, lesion_id=[f"L{n}" for n in rows.index])
    data = tinted_table(tmp_path / "scans", rows)
    lesions = [rows.lesion_id[rows.split == "test"].iloc[0], "new"]
    new = pd.DataFrame({"label": "cyst", "domain": "a", "lesion_id": lesions})
    others = tinted_table(data.parent, new, "others.csv", 1)
    pd.read_csv(others)[["path", "domain", *kept]].to_csv(others, index=False)
    study = YourGrid(**frozen, data=data, unlabelled=others, patient_column="who")

    assert sorted(study.supply.rows.manifest.rows.path) == ["oth0.png", "oth1.png"][len(kept) :]
    assert ("a test patient may be in it" in str(study.about_data()[-1])) != bool(kept)


def test_fit_says_when_it_could_not_seek_a_cluster_and_fills_no_blank_domain(frozen, sites):
    data, others = sites
    rows = pd.read_csv(data)
    rows = rows.query("label != 'cyst' or domain != 'a'")
    rows.assign(domain=rows.domain.mask(rows.index % 97 == 20)).to_csv(data, index=False)
    pd.read_csv(others)[:3].to_csv(others, index=False)
    text = str(medlib.fit(data, unlabelled=others, **frozen | {"out": None, "workers": 0}))

    assert "of 1 cell with no training label" in text
    assert "No test image is of cyst / a" in text
    assert "Too few patients are unlabelled (3 images)" in text
