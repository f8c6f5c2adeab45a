"""The correction and its rivals, matched specialists, frozen features, and your_grid's answer."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

from medlib.data.manifest import SPLITS
from medlib.errors import InputError
from medlib.grid import answer
from medlib.models.saved import load_model
from medlib.recipe import Correction
from medlib.store import Record
from medlib.studies import BeyondFoundation, BeyondShortcut, YourGrid
from medlib.train.learner import Learner
from medlib.train.objective import Objective
from tests.helpers import CPU, cached_features, grid_rows, train, write_table

POOLED, CORRECTED = "multi-domain", "multi-domain-corrected"


@pytest.fixture
def held_out_job(make_study):
    """With no cyst in the axial domain."""

    def make(**recipe):
        study = make_study(models=[POOLED], ood_levels=[100], cells=[["cyst", "axial"]])
        [run] = study.runs.values()
        return replace(run, recipe=replace(run.recipe, **recipe)).job()

    return make


@pytest.mark.parametrize("correction", [Correction(1, 0, 0), Correction(0.5, 0.1, 0.3)])
def test_the_corrected_loss_is_its_formula(held_out_job, correction):
    job = held_out_job(correction=correction)
    rows, logits = torch.arange(len(job.train)), torch.randn(len(job.train), 3, dtype=torch.float64)
    shares = pd.crosstab(job.train.domains, job.train.targets, normalize="index").to_numpy()
    priors = (1 - correction.smoothing) * shares + correction.smoothing / 3
    offsets = correction.strength * torch.tensor(priors).clamp(min=1e-12).log()[job.train.domains]
    expected = functional.cross_entropy(logits + offsets, torch.tensor(job.train.targets))
    expected += correction.anchor * (logits - logits.mean(1, keepdim=True)).square().mean()
    objective = Objective(job)

    assert shares[0, 0] == 0
    assert (objective.losses(logits, rows) * objective.shares(rows)).sum() == pytest.approx(
        expected
    )


def test_the_corrected_model_needs_no_domain_at_test_time(held_out_job):
    job = held_out_job(correction=Correction(1, 0, 0.01))
    swapped = replace(job, test=replace(job.test, domains=1 - job.test.domains))

    np.testing.assert_array_equal(train(swapped)[0]["test"], train(job)[0]["test"])


def test_moving_an_image_to_another_domain_retrains_only_models_that_read_domains(
    make_study, table
):
    rows = pd.read_csv(table)
    rows.loc[rows.index % 16 == 1, "split"] = "val"
    keys = []
    for domain in "axial", "coronal":
        rows.loc[0, "domain"] = domain
        rows.to_csv(table, index=False)
        keys.append(list(make_study(models=[POOLED, CORRECTED], ood_levels=[0]).runs))

    assert [before == after for before, after in zip(*keys, strict=True)] == [True, False]


def test_new_models_leave_the_papers_runs_as_they_are(make_study):
    more = make_study(models=[POOLED, "specialized", "specialized-matched", CORRECTED])

    assert set(make_study().runs) < set(more.runs)


def test_balanced_cells_are_drawn_equally_often(held_out_job):
    job = held_out_job(balanced_cells=True, epoch_images=20_000)
    job = replace(job, train=job.train.take(np.argsort(job.train.targets)[7:]))
    drawn = Objective(job).draw_epoch(0, torch.Generator().manual_seed(0)).numpy()
    cells = pd.Series(2 * job.train.targets + job.train.domains)

    assert cells.value_counts().min() == 2
    np.testing.assert_allclose(cells[drawn].value_counts(normalize=True), 0.2, atol=0.01)


def test_group_dro_weighs_cells_by_the_exponential_of_their_summed_losses(held_out_job):
    job = held_out_job(group_dro=0.5)
    objective, rows = Objective(job), torch.arange(len(job.train))
    hard = torch.tensor((job.train.targets == 1) & (job.train.domains == 0))
    for _ in range(2):
        objective.observe(rows, 3.0 * hard)

    assert objective.shares(rows)[hard].sum() == pytest.approx(np.exp(3) / (np.exp(3) + 4))


def test_a_matched_specialist_takes_the_pooled_models_steps_on_its_own_images(make_study):
    models = [POOLED, "specialized", "specialized-matched"]
    study = make_study(models=models, ood_levels=[50], cells=[["cyst", "axial"]], batch_size=16)
    pooled, plain, matched = (parts[0][0].job() for parts in study.plan.trials.values())
    batches = [[rows for rows, *_ in Learner(job, CPU).batches(0)] for job in (pooled, matched)]

    assert matched.train.digest == plain.train.digest
    assert [*map(len, batches[0])] == [*map(len, batches[1])] == [13, 13, 12, 12]
    assert set(torch.cat(batches[1]).bincount().tolist()) == {2, 3}


def test_development_never_touches_the_test_split(miniature, table):
    usual, development = (
        BeyondShortcut(**miniature, data=table, development=flag).manifest.rows
        for flag in (False, True)
    )

    assert set(development.path) == set(usual.path[usual.split != "test"])
    assert set(development.split) == {"train", "validation", "test"}


def test_every_cut_of_the_grid_reads_one_cache_of_features(miniature_task, table, tmp_path):
    study = BeyondFoundation(
        **miniature_task, data=table, sampling_percents=[50, 100], seeds=[1, 2]
    )
    jobs = [run.job(tmp_path) for run in list(study.runs.values())[::20]]
    for job in jobs:
        cached, afresh = (train(replace(job, store=store))[0]["test"] for store in (tmp_path, None))
        np.testing.assert_allclose(cached, afresh, atol=1e-4)

    assert len({job.train.digest for job in jobs}) == len(jobs) > 3
    splits = (split for job in jobs for split in (job.train, job.validation, job.test))
    assert cached_features(tmp_path) == len({at for split in splits for at in split.positions})


@pytest.fixture
def judged(miniature, tmp_path, monkeypatch):
    """`your_grid` on invented predictions, right as often as `skill[pooled, split]` says."""

    def export(study, run, folder):
        folder.mkdir(parents=True)
        (folder / "config.json").touch()

    monkeypatch.setattr(YourGrid, "write_model", export)
    data = write_table(tmp_path / "many", grid_rows(train=80, test=40, domains=["a/1", "b"]))

    def run(skill, **changes):
        grid = {"data": data, "sampling_percents": [100], "ood_levels": [0, 100], "seeds": [1, 2]}
        study = YourGrid(**miniature | grid | changes)
        for key, planned in study.runs.items():
            pooled, logits = study.runs[key].description.startswith(POOLED), {}
            for split in "validation", "test":
                targets = getattr(planned.selection, split).examples().targets
                wrong = np.arange(len(targets)) % 10 >= 10 * skill[pooled, split]
                logits[split] = np.eye(3)[(targets + wrong) % 3]
            provenance = {"hardware": "none"}
            study.store.save(key, logits, Record([{"validation_score": 1}], 1, 1, {}, provenance))
        results = study.run()
        folders = {str(c.parent.relative_to(study.out)) for c in study.out.rglob("config.json")}
        said = (say(results, study.recommendation) for say in (answer.answer, answer.weakest_cells))
        return "\n".join(map(str, said)), folders

    return run


@pytest.mark.parametrize(
    ("on_validation", "on_test", "phrases", "folders"),
    [
        ((0.5, 1), (1, 0.5), ["Specialise:", "pooling beats"], {"model/a_1", "model/b"}),
        ((1, 0.5), (0.5, 1), ["Pool:", "the specialized model beats pooling"], {"model"}),
        ((0.8, 0.8), (0.8, 0.8), ["Pool:", "held out, there is no clear difference"], {"model"}),
    ],
)
def test_validation_chooses_the_model_and_test_only_describes_it(
    judged, on_validation, on_test, phrases, folders, tmp_path
):
    skill = {
        (pooled, split): value
        for split, values in (("validation", on_validation), ("test", on_test))
        for pooled, value in zip((True, False), values, strict=True)
    }
    text, saved = judged(skill)

    assert all(phrase in text for phrase in phrases), text
    assert saved == folders
    if len(folders) > 1:
        with pytest.raises(InputError, match=r"Choose from .*a_1, .*b"):
            load_model(tmp_path / "out/model", CPU)


def test_the_answer_scores_a_corrected_model_too(judged):
    text, _ = judged(defaultdict(lambda: 0.8), models=[POOLED, CORRECTED])

    assert f"no clear difference on test: the {CORRECTED} model leads pooling by 0.0" in text


def test_the_answer_gives_the_saved_models_own_score(judged):
    skill = {(pooled, split): 0.5 + 0.3 * pooled for pooled in (0, 1) for split in SPLITS}
    text, _ = judged(skill)

    assert "test balanced accuracy (%) of 80.0 (" in text and "run your_task" in text
    assert "domain alone" not in text and "Left out" not in text


def test_a_telling_domain_is_warned_of_and_a_thin_cell_gets_no_advice(judged, tmp_path):
    sizes = dict.fromkeys([("cyst", "axial"), ("mass", "coronal")], (8, 4))
    data = write_table(tmp_path / "skewed", grid_rows(train=72, test=36, sizes=sizes))
    text, _ = judged(defaultdict(lambda: 0.8), data=data)
    advised = [line.split()[:2] for line in text.splitlines() if "thinning" not in line]

    assert "the domain alone, with no image, scores 60.0 (" in text  # (0.9 + 0.9 + 0) / 3
    assert "under 20 test images: 2 cells" in text
    assert ["cyst", "coronal"] in advised and ["cyst", "axial"] not in advised


def test_too_few_patients_are_not_worded_as_a_tie(judged, tmp_path):
    rows = grid_rows(train=40, test=20)
    rows["patient"] = np.where(rows.split == "test", "one", rows.index.astype(str))
    skill = {(pooled, split): 0.5 + pooled / 2 for pooled in (0, 1) for split in SPLITS}
    text, _ = judged(skill, data=write_table(tmp_path / "few", rows))

    assert "by 50.0 points, on too few test patients" in text
    assert "no clear difference" not in text


@pytest.mark.parametrize(
    ("images", "recalls", "expected"),
    [
        ([0, 20, 120], [0.1, 0.4, 0.9], "about 110 (20 to 120)"),
        ([0, 20, 120], [0.9, 0.75, 0.85], "about 70 (20 to 120)"),
        ([10, 100], [0.88, 0.9], "10 or fewer"),
        ([0, 100], [0.88, 0.9], "none"),
        ([100], [0.9], "not measured"),
    ],
)
def test_images_needed_to_come_within_five_points(images, recalls, expected):
    assert answer.images_needed(np.array(images), np.array(recalls)) == expected
