"""Attention between its projections, at lengths that are no whole number of tiles, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing


class Layer(nn.Module):
    def __init__(self, heads, is_causal=False):
        super().__init__()
        self.is_causal, self.last = is_causal, nn.Linear(64 * heads, 64)
        self.projections = nn.ModuleList(nn.Linear(64, 64 * heads) for _ in range(3))

    def forward(self, x):
        operands = (layer(x).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in self.projections)
        mixed = F.scaled_dot_product_attention(*operands, is_causal=self.is_causal)
        return self.last(mixed.transpose(1, 2).flatten(2))


def modelled_ns(tokens, is_causal=False):
    model, x = Layer(12, is_causal).bfloat16(), torch.zeros(1, tokens, 64).bfloat16()
    kernels = timing.profile(ranvier.torch.trace(model, x, compiler_args="--lnc 1").package).kernels
    return sum(kernel.work.time_ns for kernel in kernels if kernel.name.startswith("attention"))


@pytest.mark.parametrize("chip", ["--target inf2", "--lnc 1", "--lnc 2"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("tokens", "heads"), [(197, 4), (577, 3), (1025, 4)])
def test_values(tokens, heads, is_causal, chip):
    torch.manual_seed(0)
    model, x = Layer(heads, is_causal).bfloat16(), (2 * torch.randn(1, tokens, 64)).bfloat16()
    traced = ranvier.torch.trace(model, x, compiler_args=chip)
    torch.testing.assert_close(traced(x).float(), model.float()(x.float()), rtol=0.02, atol=0.02)


def test_a_short_last_tile_does_not_stop_the_pipeline():
    assert modelled_ns(1000) < 1.2 * modelled_ns(1024)


@pytest.mark.parametrize("tokens", [512, 2048])
def test_a_causal_mask_costs_no_more_than_none(tokens):
    assert modelled_ns(tokens, is_causal=True) < 1.05 * modelled_ns(tokens)


def test_keys_that_are_numbered_by_row_and_column_are_transposed_by_dma():
    def attend(query, keys, values, rows, columns):
        return F.scaled_dot_product_attention(
            query, keys, values, (rows[..., None] + columns[..., None, :]).flatten(-2)
        )

    torch.manual_seed(0)
    shapes = (300, 64), (1024, 64), (1024, 64), (300, 16), (300, 64)
    inputs = tuple(torch.randn(1, 2, *shape).bfloat16() for shape in shapes)
    traced = ranvier.torch.trace(attend, inputs, compiler_args="--lnc 1")
    torch.testing.assert_close(traced(*inputs).float(), attend(*(x.float() for x in inputs)), rtol=0.03, atol=0.03)
    assert "src=exp" in traced.package.source
