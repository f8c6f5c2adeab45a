"""The tuned ResNet is stock timm's, to rounding."""

import copy

import pytest
import timm
import torch
from torch.nn import functional
from torch.testing import assert_close

from medlib.models.small_maps import SmallMapConv, cheaper_form
from medlib.models.stock import TunedResNet
from medlib.train.processor import fast_products

NARROW = {"channels": (8, 8, 16, 16), "layers": (1, 1, 2, 2)}


def twins(architecture, size, dtype, **arguments):
    torch.manual_seed(0)
    # timm starts each block's last norm at zero, which would hide the block's convolutions.
    stock = timm.create_model(architecture, num_classes=3, zero_init_last=False, **arguments)
    stock.to(dtype)
    return stock, TunedResNet(copy.deepcopy(stock), size)


def stock_gradients(tuned):
    gradients = {name: weight.grad for name, weight in tuned.network.named_parameters()}
    for name, module in tuned.network.named_modules():
        if isinstance(module, SmallMapConv):
            gradients[f"{name}.weight"] = module.as_kernel(module.weight.grad, 0)
    return gradients


@pytest.mark.parametrize(
    ("architecture", "size", "channels", "arguments"),
    [
        ("resnet18", 32, 1, {}),
        ("resnet18", 32, 3, NARROW),
        ("resnet18", 40, 1, NARROW),
        ("resnet18", 64, 3, NARROW),
        ("resnet18", 96, 1, NARROW),
        ("resnet18d", 32, 1, NARROW),
        ("resnet50", 32, 3, NARROW),
    ],
)
def test_logits_gradients_and_weights_match_through_training(
    architecture, size, channels, arguments
):
    stock, tuned = twins(architecture, size, torch.float64, **arguments)
    # A large decay, so that dead taps that failed to decay would be far off.
    optimizers = [
        torch.optim.AdamW(model.parameters(), weight_decay=20, fused=model is tuned)
        for model in (stock, tuned)
    ]
    for rate in 1e-3, 1e-3, 3e-3, 1e-4:
        images = torch.rand(6, channels, size, size, dtype=torch.float64)
        logits = stock(images.expand(-1, 3, -1, -1)), tuned(images)
        assert_close(*logits, rtol=0, atol=1e-7)
        for output, optimizer in zip(logits, optimizers, strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(output, torch.arange(6) % 3).backward()
            optimizer.param_groups[0]["lr"] = rate
        expected = {name: weight.grad for name, weight in stock.named_parameters()}
        assert_close(stock_gradients(tuned), expected, rtol=1e-6, atol=1e-7)
        for optimizer in optimizers:
            optimizer.step()

    assert tuned.dead_tap_scale < 0.92
    assert_close(dict(tuned.stock_state()), dict(stock.state_dict()), rtol=0, atol=1e-7)


def test_float32_logits_are_as_exact_as_float32_allows():
    stock, tuned = twins("resnet18", 32, torch.float32)
    images = torch.rand(128, 3, 32, 32)
    with torch.no_grad(), fast_products():
        logits = tuned(images)

    assert_close(logits.double(), stock.double()(images.double()), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("side", "stride"), [(8, 1), (4, 1), (2, 1), (8, 2)])
def test_the_form_for_gpus_is_the_stock_convolution(side, stride):
    conv, maps = torch.nn.Conv2d(5, 7, 3, stride, 1, bias=False), torch.rand(2, 5, side, side)

    assert_close(cheaper_form(conv, side).by_library(maps), conv(maps))


@pytest.mark.parametrize("side", range(2, 9))
def test_transformed_convolutions_round_little_more_than_direct_ones(side):
    torch.manual_seed(0)
    conv, maps = torch.nn.Conv2d(32, 32, 3, 1, 1, bias=False), torch.randn(8, 32, side, side)
    exact = conv(maps)
    with torch.autocast("cpu"):
        errors = [(form(maps) - exact).norm() for form in (cheaper_form(conv, side), conv)]

    assert errors[0] < 4 * errors[1]


def test_resnet18_at_32_px_trains_4_of_its_11_million_weights():
    _, tuned = twins("resnet18", 32, torch.float32)

    assert round(tuned.trainable_params / 1e6, 1) == 11.2
    assert round(sum(weight.numel() for weight in tuned.parameters()) / 1e6, 1) == 4.2
