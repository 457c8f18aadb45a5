"""Modelled time must grow with the batch, and not leap where a tensor only just fits on chip."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ranvier.torch
from ranvier import timing

HEADS, SIDE = 16, 14


class Attention(nn.Module):
    def __init__(self, width, biased):
        super().__init__()
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.positions = nn.Parameter(torch.empty(2, SIDE, SIDE, width // HEADS)) if biased else None

    def forward(self, x):
        batch, tokens, _ = x.shape
        query, key, value = self.project(x).view(batch, tokens, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        bias = None
        if self.positions is not None:
            window = query.reshape(batch * HEADS, SIDE, SIDE, -1)
            by_row = torch.einsum("bhwc,hkc->bhwk", window, self.positions[0])
            by_column = torch.einsum("bhwc,wkc->bhwk", window, self.positions[1])
            bias = (by_row[..., None] + by_column[..., None, :]).reshape(batch, HEADS, tokens, tokens)
        mixed = functional.scaled_dot_product_attention(query, key, value, bias)
        return x + self.mix(mixed.transpose(1, 2).reshape(x.shape))


def ns_for_each_sample(batch, tokens, width, biased):
    with torch.device("meta"):
        model = nn.Sequential(Attention(width, biased), Attention(width, biased)).bfloat16()
        traced = ranvier.torch.trace(model, torch.empty(batch, tokens, width).bfloat16(), compiler_args="--lnc 1")
    return timing.profile(traced.package).latency_ns / batch


@pytest.mark.parametrize(
    ("small", "large", "layer"),
    [(4, 7, (192, 1024, False)), (25, 75, (SIDE * SIDE, 1280, True))],
    ids=["two heads share the partitions", "a bias has its heads across the partitions"],
)
def test_a_larger_batch_costs_no_more_for_each_sample(small, large, layer):
    assert ns_for_each_sample(large, *layer) <= 1.2 * ns_for_each_sample(small, *layer)
