"""A number read from a tensor is fixed only if no call could change it."""

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import UnsupportedError
from tests.pytorch.support import check


class Framed(nn.Module):
    def __init__(self, persistent=False, counts=False):
        super().__init__()
        self.register_buffer("stride", torch.tensor(4), persistent=persistent)
        self.counts = counts

    def forward(self, x):
        missing = torch.ceil(len(x) / self.stride).long() * self.stride - len(x)
        frames = nn.functional.pad(x, (0, missing)).view(-1, self.stride) if missing > 0 else x
        if self.counts:
            self.stride += 1
        return frames, self.stride + 1


def test_a_padding_computed_from_a_buffer():
    check(Framed(), torch.randn(10))


def test_sizes_computed_from_nothing():
    def split(x):
        sizes = torch.tensor([1, 2]) * torch.arange(1, 3)
        return x.split(sizes.tolist()), x[: torch.arange(len(x)).max() // 2]

    check(split, torch.randn(5))


def test_shapes_set_by_known_masks_and_counts():
    def pick(x):
        upper, thirds = torch.ones(4, 4).triu(1).bool(), torch.arange(4) % 3 == 0
        doubled = x.clone()
        doubled[:, upper] = 2 * x[:, upper]
        rows = x[:, thirds.nonzero()[:, 0]], x[..., torch.where(thirds)[0]], x[:, thirds, 1:], x[:, thirds & ~thirds]
        return doubled, *rows, x.repeat_interleave(torch.tensor([1, 0, 3]), dim=0), torch.where(thirds, 1, 2)

    check(pick, torch.randn(3, 4, 4))


def overwritten(x):
    counts = torch.zeros(2)
    first = counts[0]
    counts[:1] = x[:1]
    return x if first > 0 else -x


@pytest.mark.parametrize(
    "model",
    [Framed(persistent=True), Framed(counts=True), overwritten, lambda x: x if torch.rand(()) > 0.5 else -x],
    ids=["weight", "state", "input", "random"],
)
def test_a_number_that_may_change_is_refused(model):
    with pytest.raises(UnsupportedError, match="depends on a tensor's values"):
        ranvier.torch.trace(model, torch.randn(10))


def test_an_aliased_buffer_may_change():
    model = Framed()
    with pytest.raises(UnsupportedError, match="depends on a tensor's values"):
        ranvier.torch.trace(model, torch.randn(10), input_output_aliases={model.stride: 1})
