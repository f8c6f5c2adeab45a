from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import balanced_accuracy_score
from torchvision.transforms.v2 import functional as transforms

from benchmarks import plain_loop
from medlib.errors import RunError
from medlib.spec import Examples, Preprocessing
from medlib.train import loop
from medlib.train.batches import prepare, shift

CPU = torch.device("cpu")


@pytest.fixture
def make_job(make_study):
    def make(**changes):
        study = make_study(models=["multi-domain"], ood_levels=[0], **changes)
        [run] = study.runs.values()
        return run.job()

    return make


def first(examples, count):
    return Examples(examples.pixels, examples.positions[:count], examples.targets[:count])


def test_predicts_as_the_plain_loop_does(make_job):
    job = make_job(epochs=7, batch_size=12, learning_rates=[2e-3])
    logits, record = loop.train(job, CPU)
    expected, _ = plain_loop.train(job, torch.get_num_threads())

    assert record.history[-1]["loss"] < record.history[0]["loss"]
    assert len(set(expected)) > 1
    assert logits.argmax(axis=1).tolist() == expected.tolist()


def test_rate_falls_tenfold_every_five_epochs(make_job):
    job = make_job()
    learner, rates = loop.Learner(job, CPU), []
    for epoch in 0, 4, 5, 24:
        learner.train_epoch(loop.Images(job.train, CPU), epoch, lambda images: None)
        rates.append(learner.optimizer.param_groups[0]["lr"])

    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-7])


def test_keeps_the_first_epoch_with_the_best_validation_score(make_job, monkeypatch):
    scores = iter([0.2, 0.9, 0.9, 0.5, 0.2, 0.9])
    monkeypatch.setattr(loop, "balanced_accuracy", lambda logits, targets: next(scores))
    logits, record = loop.train(make_job(epochs=4), CPU)
    stopped_there, _ = loop.train(make_job(epochs=2), CPU)

    assert (record.kept_epoch, record.validation_score) == (2, 0.9)
    np.testing.assert_array_equal(logits, stopped_there)


def test_without_validation_keeps_the_last_epoch(make_job):
    job = make_job(epochs=3)
    _, record = loop.train(replace(job, validation=first(job.validation, 0)), CPU)

    assert (record.kept_epoch, record.validation_score) == (3, None)


@pytest.mark.parametrize(("images", "steps"), [(9, [4, 4]), (10, [4, 4, 2])])
def test_last_batch_trains_unless_it_holds_one_image(make_job, monkeypatch, images, steps):
    job, sizes = make_job(epochs=1, batch_size=4), []
    monkeypatch.setattr(loop.Learner, "step", lambda *a: sizes.append(len(a[2])) or torch.ones(()))
    loop.train(replace(job, train=first(job.train, images)), CPU)

    assert sizes == steps


def test_divergence_is_an_error_and_not_a_score(make_job):
    with pytest.raises(RunError, match="diverged"):
        loop.train(make_job(learning_rates=[1e30]), CPU)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("resnet18", {}),
        ("vit_tiny_patch16_224", {"depth": 1}),
        ("mobilenetv3_small_050", {}),
    ],
)
def test_a_saved_model_gives_the_same_logits_in_stock_timm(
    make_job, make_backbone, tmp_path, architecture, arguments
):
    job = make_job(backbone=make_backbone(architecture, **arguments))
    job = replace(job, model_folder=tmp_path / "model", recipe=replace(job.recipe, weight_decay=9))
    logits, _ = loop.train(job, CPU)

    stock = timm.create_model(f"local-dir:{job.model_folder}", pretrained=True).eval()
    images, _ = plain_loop.load(job.test, 32)
    np.testing.assert_allclose(stock(images).detach(), logits, atol=1e-4)
    assert stock.pretrained_cfg["label_names"] == ["cyst", "mass", "normal"]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_balanced_accuracy_is_scikit_learns():
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(size=(50, 5)), rng.choice([0, 1, 3], 50, p=[0.7, 0.2, 0.1])

    expected = balanced_accuracy_score(targets, logits.argmax(axis=1))
    assert loop.balanced_accuracy(logits, targets) == pytest.approx(expected)


def test_each_image_is_scaled_by_its_own_maximum_then_enlarged():
    pixels = torch.randint(0, 51, (2, 28, 28, 1), dtype=torch.uint8)
    pixels[0, 0, 0], pixels[1] = 50, 0
    images = prepare(pixels, Preprocessing())

    expected = transforms.resize(pixels[0].permute(2, 0, 1) / 50, [32, 32])
    torch.testing.assert_close(images[0], expected)
    assert images[1].eq(0).all()


def test_shift_moves_each_image_by_at_most_its_fraction():
    pixels = torch.zeros(400, 20, 20, 3, dtype=torch.uint8)
    pixels[:, 10, 7] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    moved = shift(pixels, 0.1, torch.Generator().manual_seed(0))

    image, row, column = (moved[..., 2] == 3).nonzero().T
    assert image.tolist() == list(range(400))
    assert set(zip((row - 10).tolist(), (column - 7).tolist(), strict=True)) == {
        (down, across) for down in range(-2, 3) for across in range(-2, 3)
    }
