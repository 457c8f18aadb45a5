"""Higher-order ops and function transforms inside a model."""

import pytest
import torch
from torch import func, nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ranvier.torch
from tests.pytorch.support import assert_same, check


def compare(function, reference, *inputs):
    """Eager PyTorch starts Dynamo for these ops, which takes seconds, so `reference` says the same more plainly."""
    assert_same(ranvier.torch.trace(function, inputs)(*inputs), reference(*inputs))


def test_flex_attention_with_a_bias_a_mask_and_grouped_heads():
    slopes = torch.tensor([0.1, 0.2, 0.3, 0.4])

    def flexible(query, key, document):
        mask = create_block_mask(lambda b, h, i, j: (document[i] == document[j]) & (i > j), 1, 1, 6, 6, "cpu")
        bias = lambda score, b, h, i, j: score.tanh() + slopes[h] * (j - i)  # noqa: E731
        return flex_attention(query, key, key + 1, bias, mask, enable_gqa=True)

    def plain(query, key, document):
        key, distance = key.repeat_interleave(2, 1), torch.arange(6) - torch.arange(6)[:, None]
        scores = (query @ key.mT / 4).tanh() + slopes[:, None, None] * distance
        scores = scores.masked_fill((document != document[:, None]) | (distance >= 0), -torch.inf)
        return scores.softmax(-1).nan_to_num() @ (key + 1)

    compare(flexible, plain, torch.randn(1, 4, 6, 16), torch.randn(1, 2, 6, 16), torch.tensor([0, 0, 0, 1, 1, 1]))


@pytest.mark.parametrize("steps", [3, 20])
def test_scans_and_maps(steps):
    def model(x):
        return (
            scan(lambda total, row: (total + row, total * 2), torch.zeros(2), x, reverse=True),
            associative_scan(torch.add, x, 0, combine_mode="generic"),
            map_rows(lambda row, factor: row.flip(0) * factor, x, x[0]),
        )

    def plain(x):
        return (x.sum(0), (x.flip(0).cumsum(0).flip(0) - x) * 2), x.cumsum(0), x.flip(1) * x[0]

    compare(model, plain, torch.randn(steps, 2))


def test_a_loop_writes_a_tensor_from_outside():
    def model(x, count):
        rows = torch.zeros(4, 3)

        def step(index):
            rows[index] += x[index] * index
            return (index + 1,)

        torch.while_loop(lambda index: index < count, step, (torch.tensor(0),))
        return rows

    factors = torch.tensor([[0.0], [1], [2], [0]])
    compare(model, lambda x, count: x * factors, torch.randn(4, 3), torch.tensor(3))


@pytest.mark.parametrize(
    "transform",
    [
        lambda energy, x: func.vmap(func.grad_and_value(energy))(x),
        lambda energy, x: func.jvp(energy, (x,), (x.cos(),)),
        pytest.param(lambda energy, x: func.jacrev(func.grad(energy))(x[0]), marks=pytest.mark.slow),
        pytest.param(lambda energy, x: func.hessian(energy)(x[0]), marks=pytest.mark.slow),
    ],
)
def test_function_transforms(transform):
    layer = nn.Linear(3, 4)
    check(lambda x: transform(lambda y: layer(y).tanh().square().sum(), x), torch.randn(2, 3))


def test_first_and_second_derivatives_in_forward():
    layer = nn.Linear(3, 4)

    @torch.enable_grad()
    def derivatives(x):
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
        return first.detach(), torch.autograd.grad(first[:, 0].sum(), x)[0]

    check(derivatives, torch.randn(2, 3))
