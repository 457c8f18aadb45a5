"""Layers that the compiler computes in another way than they are written."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing
from ranvier.graph import build
from ranvier.graph.ops import Fn
from tests.backend.cases import check

CHANNELS = 96


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1))


def depthwise():
    return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS)


MODELS = {
    "before a layer norm": (lambda: [depthwise(), ChannelNorm(CHANNELS)], True),
    "between clamps": (lambda: [nn.ReLU6(), depthwise(), nn.ReLU6(), nn.Conv2d(CHANNELS, 8, 1)], True),
    "open to infinities": (lambda: [depthwise(), nn.ReLU6(), nn.Conv2d(CHANNELS, 8, 1)], False),
    "as the last layer": (lambda: [nn.ReLU6(), depthwise()], False),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_depthwise_convolution_takes_the_tensor_engine_only_where_its_nans_are_eagers(name, monkeypatch):
    torch.manual_seed(0)
    layers, on_diagonals = MODELS[name]
    model, x = nn.Sequential(*layers()).bfloat16().eval(), torch.randn(2, CHANNELS, 12, 13).bfloat16()
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    assert (timing.profile(traced.package).work.flops >= 2 * 9 * CHANNELS * x.numel()) == on_diagonals
    x[0, 3, 2, 2], x[1, 70, 8, 9] = torch.nan, -torch.inf
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    with torch.no_grad():
        torch.testing.assert_close(traced(x), model(x), rtol=0.05, atol=0.1, equal_nan=True)


def test_a_quantised_weight_is_widened_on_the_chip():
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(-128, 128, (1500, 700), dtype=torch.int8))
            self.register_buffer("scale", torch.rand(1500, 1) / 1000)

        def forward(self, x):
            return F.linear(x, self.weight.to(x.dtype) * self.scale)

    torch.manual_seed(0)
    model, x = Quantised().eval(), torch.randn(3, 700)
    traced = ranvier.torch.trace(model, x)
    torch.testing.assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)
    assert timing.profile(traced.package).hbm_bytes < 1.2 * model.weight.numel()


@pytest.mark.parametrize("options", [{"target": "trn1"}, {"lnc": 2}])
def test_a_large_rotary_embedding_goes_half_by_half(options):
    def rotated(x, cos, sin):
        exchanged = [build.apply(Fn.NEGATE, build.slice_axis(x, 2, 48, 96)), build.slice_axis(x, 2, 0, 48)]
        cos, sin = (build.broadcast_to(each, x.shape) for each in (cos, sin))
        return build.add(build.multiply(x, cos), build.multiply(build.concatenate(exchanged, 2), sin))

    def reference(x, cos, sin):
        return x * cos + torch.cat([-x[..., 48:], x[..., :48]], 2) * sin

    package = check(rotated, reference, [11, 1025, 96], [1025, 96], [1025, 96], **options)
    assert package.program.kernels == 2
