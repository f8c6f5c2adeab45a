"""The search, from its plan to a saved blend."""

import shutil
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import medlib
from medlib.errors import InputError
from medlib.models.methods import METHODS
from medlib.models.price import Price
from medlib.recipe import Augmentation
from medlib.search import exhibits
from medlib.store import Record
from medlib.studies import YourTask
from medlib.tasks import answer
from medlib.tasks.plan import thinned
from medlib.train.batches import augment
from medlib.train.objective import Objective
from tests.helpers import grid_rows, manifest_of, write_table

UNEVEN = {("cyst", "axial"): (8, 10), ("cyst", "coronal"): (4, 10)}


@pytest.fixture
def settings(miniature_task, table):
    chosen = {k: v for k, v in miniature_task.items() if k not in ("epochs", "medical_backbone")}
    return chosen | {"data": table, "workers": 0}


@pytest.fixture
def uneven(settings, tmp_path):
    rows = grid_rows(train=120, test=60, sizes=UNEVEN)
    return settings | {"data": write_table(tmp_path / "uneven", rows)}


def invented(study, skill):
    """Runs the race on logits that are `skill(run, split)` strong, in place of trainings."""
    for stage in range(3):
        for run in study.rounds()[stage]:
            rng, logits = np.random.default_rng(int(run.key[:8], 16)), {}
            for split in "validation", "test":
                targets = getattr(run.selection, split).examples().targets
                logits[split] = skill(run, split) * np.eye(3)[targets]
                logits[split] += rng.normal(size=(len(targets), 3))
            sizes = {"trainable": 5, "head": 1, "backbone": 9, "width": 2, "peak_bytes": 1}
            history = [{"loss": 1, "validation_score": 0.5}]
            study.store.save(run.key, logits, Record(history, 1, 1, sizes, {"hardware": "none"}))
    return study.train()


def test_validation_alone_decides_who_goes_on_and_who_is_saved(uneven):
    def skill(run, split):
        return 4 * ((run.model.method == "gapt") == (split == "validation"))

    study = YourTask(**uneven)
    results = invented(study, skill)
    race, tried = results.race.set_index("candidate"), exhibits.tried(results).frame
    heats = [run for run in study.runs.values() if "heat" in run.description]

    assert {run.model.method for run in study.runs.values()} == {
        *(name for name, method in METHODS.items() if method.second != "medical"),
        *("cnn", "depths"),
    }
    assert [member.run.model.method for member in results.best().members] == ["gapt"]
    assert race.is_finalist.sum() == 3 and race.last_round["full"] == 2
    assert len(heats) == 11 + 6 and not any(len(run.selection.test) for run in heats)
    assert set(results.scores.method) == {"saved model", *race.index[race.is_finalist]}
    assert tried["validation (%)"].isna().equals(tried.fate.str.startswith("dropped"))
    assert "better than that trivial answer, so do not use it" in str(answer.answer(results))


def test_the_answer_stands_beside_the_trivial_one_and_says_what_it_assumes(uneven):
    even = invented(YourTask(**uneven), lambda run, split: 1.5)
    usual = invented(YourTask(**uneven, metric="accuracy"), lambda run, split: 1.5)
    text = str(answer.answer(even))

    assert f"balanced accuracy (%) is {100 * even.means.score[0]:.1f} (" in text
    assert "always answering mass gets 33.3." in text and "do not use" not in text
    assert "It is a blend" in text and "equally common" in text
    assert answer.recalls(even).frame["test images"].tolist() == [20, 120, 120]
    assert f"gets {100 * 120 / 260:.1f}." in str(answer.answer(usual))
    assert usual.best().blend.frequencies == pytest.approx(
        [9 / 369, 180 / 369, 180 / 369], abs=2e-3
    )
    assert usual.best().blend.biases[0] < even.best().blend.biases[0] - 2


@pytest.mark.parametrize(("helps", "phrase"), [(True, "may help"), (False, "is unclear")])
def test_the_outlook_follows_what_longer_training_and_more_images_gave(uneven, helps, phrase):
    def skill(run, split):
        is_less = "heat" in run.description or "quarter" in run.description
        return 0 if helps and is_less else 9

    outlook = invented(YourTask(**uneven, epochs=5), skill).outlook

    assert [phrase in line for line in outlook] == [True, True]


@pytest.mark.parametrize("budget", [0.02, 0.1, 0.3])
def test_a_search_spends_its_budget_and_no_more(uneven, budget):
    study = YourTask(**uneven, budget=budget, epochs=1000)
    work, read = 0, set()
    for run in study.runs.values():
        price, rows = Price.of(run.model, 32), run.selection
        if copies := run.recipe.cached_copies:
            sets = (rows.train, copies), (rows.validation, 1), (rows.test, 1)
            read |= {(part.digest, len(part) * count * price.predicted) for part, count in sets}
        else:
            scored = len(rows.validation) + len(rows.test)
            work += run.image_passes * price.trained + scored * price.predicted

    assert 0.9 * budget < work + sum(cost for _, cost in read) <= budget * 1.001


def test_a_small_budget_keeps_the_favourites_and_names_the_rest(uneven):
    study = YourTask(**uneven, budget=0.002)

    assert [one.name for one in study.races[study.tasks[0]].candidates] == ["full", "cnn"]
    assert "too small to try full, turned; linear;" in str(study.about_plan())
    assert all(len(run.selection.test) == 260 for run in study.runs.values())


def test_a_gpu_gets_larger_images_and_named_methods_keep_their_terms(settings):
    bare = {"store": settings["store"]}
    named, table = YourTask(**settings, methods=["linear"]), YourTask(**settings, methods="all")

    assert [YourTask(**bare, device=kind).image_size for kind in ("cpu", "cuda")] == [112, 224]
    assert YourTask(**bare, slurm={"gres": "gpu:1"}).backbone == "dinov2-small"
    assert (named.max_test_images, named.tasks[0].metric) == (None, "balanced_accuracy")
    assert (table.max_test_images, table.tasks[0].metric, len(table.runs)) == (500, "accuracy", 12)
    assert len({(run.image_passes, run.selection.train.digest) for run in table.runs.values()}) == 1
    with pytest.raises(InputError, match="budget is for the search"):
        YourTask(**settings, methods=["linear"], budget=5)
    with pytest.raises(InputError, match="budget: 0 is not valid"):
        YourTask(**settings, budget=0)


def test_raced_methods_end_in_the_tables_own_trainings(uneven):
    chosen = uneven | {"methods": "all", "search_rates": True}
    raced, table = YourTask(**chosen, race=True), YourTask(**chosen)

    def skill(run, split):
        return 4 * ((run.model.method, run.recipe.learning_rate) == ("lora", 3e-3))

    best = invented(raced, skill).best()

    assert [member.entry.columns["method"] for member in best.members] == ["lora at 0.003"]
    assert [len(runs) for runs in raced.rounds()] == [24, 6, 2]
    assert best.run.key in table.runs


def test_rare_classes_are_kept_first():
    sizes = {("cyst", "axial"): (3, 1), ("cyst", "coronal"): (2, 1), ("mass", "axial"): (300, 1)}
    manifest = manifest_of(grid_rows(train=100, sizes=sizes))
    few, more = (thinned(manifest, "train", most, 0, rare_first=True) for most in (85, 505))

    assert np.bincount(manifest.targets[few]).tolist() == [5, 40, 40]
    assert np.bincount(manifest.targets[more]).tolist() == [5, 300, 200]
    assert set(few) < set(more)


def test_classes_are_drawn_by_the_roots_of_their_counts_and_learned_as_even(uneven):
    job = YourTask(**uneven).entries[0].first.job()
    objective, targets = Objective(job), job.train.targets
    rows = torch.cat([objective.draw_epoch(e, None) for e in range(job.recipe.epochs)])
    shares = np.sqrt([9, 180, 180]) / np.sqrt([9, 180, 180]).sum()
    times = pd.Series(Counter(rows.tolist())).groupby(lambda row: targets[row])
    logits = torch.zeros(3, requires_grad=True)
    objective.losses(logits.expand(len(rows), 3), rows).mean().backward()

    assert np.bincount(targets[rows]) / len(rows) == pytest.approx(shares, abs=0.02)
    assert (times.max() - times.min() <= 1).all() and times.size().tolist() == [9, 180, 180]
    assert logits.grad.abs().max() < 0.02  # knowing nothing, even logits are the best answer


def test_quarter_turns_are_torchs_own():
    images, draws = torch.rand(1, 3, 8, 8).expand(4, -1, -1, -1), torch.full((4, 3), 0.5)
    draws[:, 0] = torch.tensor([0.125, 0.375, 0.625, 0.875])
    turned = augment(images, Augmentation(quarter_turns=True), draws)

    torch.testing.assert_close(turned, torch.stack([images[0].rot90(k, (1, 2)) for k in range(4)]))


@pytest.mark.slow
def test_a_blend_works_wherever_a_model_does(settings, monkeypatch, tmp_path):
    monkeypatch.setattr("medlib.search.blend.LEAST_GAIN", -0.9)  # so that every finalist is in
    study = YourTask(**settings, epochs=4)
    best, data = study.run().best(), medlib.load(settings["data"], store=settings["store"])
    model = medlib.load_model(medlib.load_model(study.out / "model").save(tmp_path / "copy"))
    found = model.predict(
        study.manifests[0].rows.path[best.entry.scored].map(data.study.data[0].parent.joinpath)
    )
    fitted = medlib.fit(
        data, **{k: v for k, v in settings.items() if k not in ("data", "out")}, epochs=4
    )

    assert len(best.members) == 3
    np.testing.assert_allclose(
        found[model.classes], torch.tensor(best.logits).softmax(1), atol=5e-3
    )
    assert (
        fitted.evaluate(data)["balanced_accuracy"] == model.evaluate(data)["balanced_accuracy"] == 1
    )
    tuned = medlib.fit(method="linear", **settings | {"backbone": tmp_path / "copy", "epochs": 1})
    tuned.save(tmp_path / "copy")
    assert not list(tmp_path.glob("copy/member*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "phrase"),
    [
        (["a"] * 20 + ["b"] * 17 + ["rare"] * 3, "Too few test images to trust the recall of"),
        (["a", "b"] * 3, "too few test patients"),
        (["a", "b", "a|b", "c"] * 10, "each label is as often present as absent"),
    ],
)
def test_thin_input_gets_a_wide_interval_or_none(settings, tmp_path, labels, phrase):
    data = write_table(tmp_path / "thin", pd.DataFrame({"label": labels}))
    results = YourTask(**settings | {"data": data}, epochs=2).run()
    saved = results.means.iloc[0]

    assert phrase in str(answer.answer(results))
    assert not saved.high - saved.low < 0.2


@pytest.mark.slow
def test_killed_and_restarted_a_search_ends_with_the_same_model(settings, tmp_path):
    def start(name):
        chosen = settings | {"store": tmp_path / name, "out": tmp_path / name / "out", "epochs": 4}
        chosen = {key: v if isinstance(v, int) else str(v) for key, v in chosen.items()}
        script = f"from medlib.studies import YourTask; YourTask(**{chosen}).run()"
        return subprocess.Popen([sys.executable, "-c", script])

    for name in "whole", "killed":
        shutil.copytree(settings["store"], tmp_path / name)
    assert start("whole").wait() == 0
    killed = start("killed")
    while len(list(tmp_path.glob("killed/runs/*/*.safetensors"))) < 13:
        assert killed.poll() is None
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() and start("killed").wait() == 0

    whole, resumed = (
        {path.relative_to(model): path.read_bytes() for path in model.rglob("*.*")}
        for model in (tmp_path / name / "out/model" for name in ("whole", "killed"))
    )
    assert whole and whole == resumed
    assert not pd.read_csv(tmp_path / "killed/out/runs.csv").trained.all()


def test_a_cap_on_the_training_images_is_what_the_plan_and_the_outlook_count(uneven):
    study = YourTask(**uneven, max_train_images=40)
    results = invented(study, lambda run, split: 1)

    assert "They draw on 40 training images" in " ".join(study.plan_notes())
    assert "from 40 training images" in results.outlook[0]
    assert "unused" not in results.outlook[0]
