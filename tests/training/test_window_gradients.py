"""The gradients of pooling, padding and resizing, at ties and at values that are not finite, against eager PyTorch."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import ranvier.torch

POOLINGS = {
    "a stem's": (partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), (2, 3, 12, 13)),
    "unpadded": (partial(F.max_pool2d, kernel_size=3, stride=2), (3, 12, 11)),
    "in place": (partial(F.max_pool2d, kernel_size=(3, 5), stride=1, padding=(1, 2)), (2, 3, 7, 9)),
    "rounded up": (partial(F.max_pool2d, kernel_size=(4, 3), stride=(3, 2), padding=1, ceil_mode=True), (1, 4, 9, 10)),
    "of a line": (partial(F.max_pool1d, kernel_size=5, stride=2, padding=2), (2, 3, 40)),
    "of a volume": (partial(F.max_pool3d, kernel_size=(2, 3, 3), stride=(1, 2, 2), padding=1), (1, 2, 4, 7, 6)),
}


def pulled_back(function):
    def gradient(x, cotangent):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x), x, cotangent)[0]

    return gradient


@pytest.mark.filterwarnings("ignore:.*nki-nan")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", POOLINGS)
def test_a_maximum_passes_its_gradient_to_the_element_that_eager_picks(name, dtype, monkeypatch):
    torch.manual_seed(0)
    function, shape = POOLINGS[name]
    x = torch.randint(3, shape).to(dtype)
    cotangent = torch.randint(1, 9, function(x).shape).to(dtype)
    traced = ranvier.torch.trace(pulled_back(function), (x, cotangent))
    monkeypatch.delenv("RANVIER_STRICT", raising=False)
    for value, share in (0, 0), (-torch.inf, 0.9), (torch.nan, 0.2), (torch.inf, 0.2):
        marked = x.masked_fill(torch.rand(shape) < share, value)
        assert torch.equal(traced(marked, cotangent), pulled_back(function)(marked, cotangent))


@pytest.mark.parametrize(
    "function",
    [
        partial(F.pad, pad=(3, 1, 2, 6), mode="reflect"),
        partial(F.pad, pad=(-2, 3, 1, -1), mode="reflect"),
        partial(F.interpolate, scale_factor=2),
    ],
)
def test_a_gradient_by_position_needs_no_scatter(function):
    torch.manual_seed(0)
    x = torch.randn(2, 5, 7, 9)
    inputs = x, torch.randn(function(x).shape)
    traced = ranvier.torch.trace(pulled_back(function), inputs)
    torch.testing.assert_close(traced(*inputs), pulled_back(function)(*inputs))
    assert "def scatter" not in traced.package.source and "def gather" not in traced.package.source
