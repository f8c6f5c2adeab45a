from dataclasses import replace

import numpy as np
import psutil
import pytest
import timm
import torch
from torchvision.transforms.v2 import functional as transforms

from benchmarks import plain_loop
from medlib.errors import RunError
from medlib.models.inputs import prepare
from medlib.recipe import Augmentation, Cosine, Preprocessing
from medlib.squares import Squares, write_view
from medlib.train import loop
from medlib.train.batches import augment, shift
from medlib.train.learner import Learner
from medlib.train.processor import product_type
from tests import helpers
from tests.helpers import CPU, save_model


def first(examples, count):
    return examples.take(np.arange(count))


def train(job):
    logits, record = helpers.train(job)
    return logits["test"], record


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_predicts_as_the_plain_loop_does(make_grid_job, make_backbone, seed):
    # Batch normalisation over a dozen 1x1 maps would blow rounding up into other answers.
    backbone = make_backbone("vit_tiny_patch16_224", depth=1, embed_dim=24, img_size=32)
    job = make_grid_job(epochs=7, batch_size=12, backbone=backbone, seeds=[seed])
    logits, record = train(job)
    expected = plain_loop.train(job).predicted

    assert record.history[-1]["loss"] < record.history[0]["loss"]
    assert len(set(expected)) > 1
    assert logits.argmax(axis=1).tolist() == expected.tolist()


def test_rate_falls_tenfold_every_five_epochs(make_grid_job):
    job = make_grid_job()
    learner, rates = Learner(job, CPU), []
    for epoch in 0, 4, 5, 24:
        list(learner.train_epoch(learner.inputs(job.train), epoch))
        rates.append(learner.optimizer.param_groups[0]["lr"].item())

    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-7])


def test_keeps_the_first_epoch_with_the_best_validation_score(make_grid_job, monkeypatch):
    scores = iter([0.2, 0.9, 0.9, 0.5, 0.2, 0.9])
    monkeypatch.setattr(loop.metrics, "score", lambda *arguments: next(scores))
    logits, record = train(make_grid_job(epochs=4))
    stopped_there, _ = train(make_grid_job(epochs=2))

    assert (record.kept_epoch, record.validation_score) == (2, 0.9)
    np.testing.assert_array_equal(logits, stopped_there)


def test_without_validation_keeps_the_last_epoch(make_grid_job):
    job = make_grid_job(epochs=3)
    _, record = train(replace(job, validation=first(job.validation, 0)))

    assert (record.kept_epoch, record.validation_score) == (3, None)


@pytest.mark.parametrize(
    ("images", "batch", "steps"),
    [(9, 4, [3, 3, 3]), (10, 4, [4, 3, 3]), (8, 4, [4, 4]), (5, 2, [3, 2]), (3, 9, [3])],
)
def test_an_epochs_batches_are_even_and_never_one_image(
    make_grid_job, monkeypatch, images, batch, steps
):
    job, sizes = make_grid_job(epochs=1, batch_size=batch), []
    monkeypatch.setattr(Learner, "step", lambda *a: sizes.append(len(a[2])))
    train(replace(job, train=first(job.train, images)))

    assert sizes == steps


def test_pixels_larger_than_memory_train(make_grid_job, tmp_path):
    job, count = make_grid_job(), 2 * psutil.virtual_memory().total // 28**2
    # A sparse file, which takes no room on disk.
    huge = np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.uint8, (count, 28, 28, 1))
    far = np.linspace(0, count - 1, len(job.train)).astype(int)
    huge[far] = Squares(job.train.pixels)[:][job.train.positions]
    write_view(tmp_path / "huge.view", ["huge"], np.column_stack([0 * far, far]), 1)
    moved = replace(job.train, pixels=tmp_path / "huge.view", positions=np.arange(len(far)))

    np.testing.assert_array_equal(train(replace(job, train=moved))[0], train(job)[0])


def test_divergence_is_an_error_and_not_a_score(make_grid_job):
    with pytest.raises(RunError, match="diverged"):
        train(make_grid_job(learning_rates=[1e30]))


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("resnet18", {}),
        ("vit_tiny_patch16_224", {"depth": 1}),
        ("mobilenetv3_small_050", {}),
    ],
)
def test_a_saved_model_gives_the_same_logits_in_stock_timm(
    make_grid_job, make_backbone, tmp_path, architecture, arguments
):
    job = make_grid_job(backbone=make_backbone(architecture, **arguments))
    job = replace(
        job,
        store=tmp_path,
        keep_weights=True,
        recipe=replace(job.recipe, weight_decay=9),
    )
    logits, _ = train(job)
    save_model(job, tmp_path / "model")

    stock = timm.create_model(f"local-dir:{tmp_path}/model", pretrained=True).eval()
    images, _ = plain_loop.load(job.test, 32)
    np.testing.assert_allclose(stock(images).detach(), logits, atol=1e-4)
    assert stock.pretrained_cfg["label_names"] == ["cyst", "mass", "normal"]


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
    moved = shift(pixels, 0.1, torch.rand(400, 2, generator=torch.Generator().manual_seed(0)))

    image, row, column = (moved[..., 2] == 3).nonzero().T
    assert image.tolist() == list(range(400))
    assert set(zip((row - 10).tolist(), (column - 7).tolist(), strict=True)) == {
        (down, across) for down in range(-2, 3) for across in range(-2, 3)
    }


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_turns_zooms_and_mirrors_as_torchvision_does(flip):
    images = transforms.gaussian_blur(torch.rand(2, 3, 48, 48), 9, 3.0)
    draws = torch.tensor([[0.5, 0.5, 0.0], [1.0, 1.0, 1.0]])
    same, changed = augment(images, Augmentation(flip=flip), draws)

    expected = transforms.affine(images[1], -10.0, [0, 0], 1.1, [0.0], interpolation=2)
    torch.testing.assert_close(same, images[0], atol=1e-5, rtol=0)
    torch.testing.assert_close(changed, expected.flip(-1) if flip else expected, atol=1e-4, rtol=0)


def test_cosine_warms_up_for_a_tenth_and_ends_at_zero():
    factors = [Cosine().rate_factor(epoch, 100) for epoch in (0, 5, 10, 55, 100)]

    assert factors == pytest.approx([0, 0.5, 1, 0.5, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_learns_what_float32_does(make_grid_job, monkeypatch, dtype):
    job = make_grid_job({"keeps_last": True}, epochs=5, batch_size=12, learning_rates=[0.01])
    exact, _ = train(job)
    monkeypatch.setattr("medlib.train.learner.product_type", lambda *_: dtype)
    rounded, record = train(job)

    assert f"torch.{record.provenance['precision']}" == str(dtype)
    assert not np.array_equal(rounded, exact)
    assert rounded.argmax(axis=1).tolist() == exact.argmax(axis=1).tolist()
    assert exact.argmax(axis=1).tolist() == job.test.targets.tolist()


@pytest.mark.parametrize(
    ("major", "expected"), [(9, torch.bfloat16), (7, torch.float16), (6, torch.float32)]
)
def test_each_generation_of_card_multiplies_in_its_own_type(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))

    assert product_type("mixed", torch.device("cuda:0")) == expected
    assert product_type("float32", torch.device("cuda:0")) == torch.float32
