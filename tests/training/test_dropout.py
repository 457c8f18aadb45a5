"""Dropout's masks, and attention that draws one."""

import math

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ranvier.torch import compile_step


def results_of(function, *parameters):
    """What `function` returns, and then the gradients of the sum of the first of those."""
    model = nn.ParameterList(parameters)
    optimizer = optim.SGD(model.parameters(), lr=0.0)

    def step():
        optimizer.zero_grad()
        results = function(*model)
        results[0].sum().backward()
        optimizer.step()
        return *(each.detach() for each in results), *(each.grad for each in model)

    return compile_step(step, model, optimizer)()


@pytest.mark.parametrize("shape", [(6, 4, 80, 96), (46_001,), (9000, 5)])
def test_the_masks_of_one_step_are_independent(shape):
    """Each bound is five standard deviations of independent draws."""
    torch.manual_seed(0)
    *dropped, _ = results_of(lambda x: [F.dropout(x, 0.5) for _ in range(6)], torch.ones(shape))
    signs, bound = torch.stack(dropped).flatten(1) - 1, 5 / math.sqrt(math.prod(shape))
    assert signs.mean(1).abs().max() < bound
    assert (signs @ signs.T / signs.shape[1] - torch.eye(6)).abs().max() < bound
    assert (signs[:-2] * signs[1:-1] * signs[2:]).mean(1).abs().max() < bound
    assert (signs[:, 1:] * signs[:, :-1]).mean(1).abs().max() < bound


def test_a_checkpoint_draws_its_large_masks_again():
    def twice(x):
        return F.dropout(F.dropout(x, 0.5), 0.5)

    dropped, gradient = results_of(lambda x: [checkpoint(twice, x, use_reentrant=False)], torch.ones(80, 96))
    assert dropped.equal(gradient) and abs((dropped == 4).float().mean() - 0.25) < 0.025


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (4, {}),
        (4, {"is_causal": True, "scale": 0.3}),
        (2, {"enable_gqa": True}),
        (4, {"attn_mask": torch.arange(40) < 29}),
    ],
    ids=["plain", "causal", "grouped", "masked"],
)
@pytest.mark.parametrize("order", [1, 2])
def test_attention_with_dropout_is_differentiated_under_the_mask_that_it_drew(groups, options, order):
    """Values that begin with the identity show which weights were kept."""
    torch.manual_seed(0)
    query, key, target = (torch.randn(2, heads, 40, width) for heads, width in ((4, 16), (groups, 16), (4, 48)))
    value = torch.cat([torch.eye(40).expand(2, groups, 40, 40), torch.randn(2, groups, 40, 8)], 3)
    tensors = [each.bfloat16() for each in (query, key, value)]

    def loss_of(mixed, query):
        loss = (mixed * target).sum()
        return loss if order == 1 else torch.autograd.grad(loss, query, create_graph=True)[0].square().sum()

    def attend(*tensors):
        mixed = F.scaled_dot_product_attention(*tensors, dropout_p=0.25, **options)
        return loss_of(mixed, tensors[0]), mixed

    _, mixed, *gradients = results_of(attend, *tensors)
    query, key, value = (each.double().requires_grad_() for each in tensors)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        weights = F.scaled_dot_product_attention(query, key, value.detach(), **options)[..., :40]
    kept = mixed[..., :40] != 0
    assert abs(kept[weights > 0].float().mean() - 0.75) < 0.03
    expected = (weights * kept / 0.75) @ value.repeat_interleave(4 // groups, 1)
    loss_of(expected, query).backward()
    for found, wanted in zip((mixed, *gradients), (expected, query.grad, key.grad, value.grad), strict=True):
        assert (found - wanted).norm() < 0.015 * wanted.norm()
