"""Convolutions of few channels, which share the array, and the poolings that they take in."""

import copy

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import timing

ONE_CORE, TWO_CORES, INF2 = "--target trn2 --lnc 1", "--target trn2 --lnc 2", "--target inf2"


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(super().forward(x) + x)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()


def layer(channels, features, size=3, **options):
    return nn.Conv2d(channels, features, size, **{"padding": size // 2} | options), nn.ReLU()


MODELS = {
    "two thin layers": (
        lambda: nn.Sequential(*layer(3, 16), nn.MaxPool2d(2), *layer(16, 32), nn.MaxPool2d(2)),
        (5, 3, 70, 66),
    ),
    "a stem": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(64, 8, 1)
        ),
        (2, 3, 69, 73),
    ),
    "odd features": (lambda: nn.Sequential(*layer(1, 6, 5), nn.AvgPool2d(2), nn.Tanh()), (3, 1, 41, 37)),
    "spare partitions": (lambda: nn.Sequential(*layer(24, 20, dilation=2), nn.MaxPool2d(3)), (3, 24, 45, 39)),
    "many features": (lambda: nn.Sequential(nn.Conv2d(4, 130, 3), nn.SiLU()), (1, 4, 35, 36)),
    "long rows": (lambda: nn.Sequential(*layer(2, 8), nn.MaxPool2d(2, ceil_mode=True)), (1, 2, 5, 1031)),
    "one large image": (
        lambda: nn.Sequential(*layer(3, 12, 5), nn.MaxPool2d(3, 2, 1), *layer(12, 24)),
        (1, 3, 48, 1301),
    ),
    "a residual": (lambda: nn.Sequential(*layer(32, 32, 1), Residual(*layer(32, 32))), (2, 32, 64, 40)),
    "shallow sums": (
        lambda: nn.Sequential(
            *layer(40, 130, 1),
            *layer(130, 64, 1),
            Residual(nn.Conv2d(64, 64, 1)),
            *layer(64, 20, 1),
            *layer(20, 256, 1),
        ),
        (2, 40, 57, 59),
    ),
    "channels last": (lambda: ChannelsLast(*layer(3, 16, stride=2)), (2, 67, 65, 3)),
}


@pytest.mark.parametrize("arguments", [ONE_CORE, TWO_CORES, INF2])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:.*nki-nan")
def test_values_and_what_is_not_finite_are_eagers(name, arguments, monkeypatch):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, x = build().bfloat16().eval(), torch.randn(shape).bfloat16()
    traced, wide = ranvier.torch.trace(model, x, compiler_args=arguments), copy.deepcopy(model).float()
    with torch.no_grad():
        torch.testing.assert_close(traced(x).float(), wide(x.float()), rtol=0.02, atol=0.02)
        # The ends of rows and of images lie beside others' padding.
        x[0, 0, 0, 0], x[0, -1, 2, -1], x[-1, 0, 4, 0], x[-1, -1, -1, -1] = torch.inf, torch.nan, torch.inf, -torch.inf
        monkeypatch.delenv("RANVIER_STRICT", raising=False)
        torch.testing.assert_close(traced(x).float(), wide(x.float()), rtol=0.02, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("arguments", [ONE_CORE, TWO_CORES, f"{ONE_CORE} --auto-cast matmult --auto-cast-type tf32"])
def test_weights_and_scales_may_be_computed(arguments):
    class Layer(nn.Module):
        def forward(self, x, filters, variance):
            scale = (variance.exp().sum(1) + 1).rsqrt()[:, None, None]
            y = nn.functional.conv2d(x, filters / filters.norm(), padding=1)
            return nn.functional.max_pool2d(torch.relu(y * scale), 3, 2, 1)

    torch.manual_seed(0)
    inputs = torch.randn(1, 3, 80, 70), torch.randn(64, 3, 3, 3), torch.randn(64, 5)
    traced = ranvier.torch.trace(Layer(), inputs, compiler_args=arguments)
    torch.testing.assert_close(traced(*inputs), Layer()(*inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("arguments", [ONE_CORE, TWO_CORES, INF2])
def test_a_pooled_layer_fits_the_smallest_launch(arguments):
    torch.manual_seed(0)
    model, x = nn.Sequential(*layer(8, 16), nn.MaxPool2d(3, 2, 1)).bfloat16(), torch.randn(7, 8, 130, 50).bfloat16()
    traced = ranvier.torch.trace(model, x, compiler_args=f"{arguments} --max-instructions 1000")
    with torch.no_grad():
        torch.testing.assert_close(traced(x), model(x), rtol=0.02, atol=0.02)


def test_a_thin_layer_and_its_pooling_are_one_kernel_that_fills_the_engines():
    model, x = nn.Sequential(*layer(3, 16), nn.MaxPool2d(2)).bfloat16(), torch.randn(13, 3, 192, 256).bfloat16()
    profile = timing.profile(ranvier.torch.trace(model, x, compiler_args=ONE_CORE).package)
    results_in_a_partition = 16 * x.numel() // 3 // 128
    assert len(profile.kernels) == 1
    assert profile.latency_ns < 2.6 * results_in_a_partition
