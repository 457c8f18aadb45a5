"""Gradients through `torch.compile`."""

import copy

import pytest
import torch
from torch import nn

from tests.pytorch.support import assert_same
from tests.training.models import cnn, transformer


@pytest.mark.parametrize("make", [cnn, transformer])
def test_gradients_match_eager(make):
    model, (x, target) = make()
    twin = copy.deepcopy(model)
    for function in torch.compile(model, backend="ranvier", fullgraph=True), twin:
        nn.functional.cross_entropy(function(x), target).backward()
    assert_same(*({name: each.grad for name, each in m.named_parameters()} for m in (model, twin)))
    assert_same(dict(model.named_buffers()), dict(twin.named_buffers()))


def test_dropout_draws_one_mask_for_each_step():
    dropout = torch.compile(nn.Dropout(0.25), backend="ranvier")
    x = torch.ones(400, requires_grad=True)
    first, second = dropout(x), dropout(x)
    for dropped in first, second:
        assert torch.autograd.grad(dropped.sum(), x)[0].equal(dropped)
    assert 60 < (first == 0).sum() < 140 and 110 < (first != second).sum() < 190


def test_a_large_mask_keeps_its_share_with_no_pattern():
    """Each bound is five standard deviations of a mask of independent draws, or more."""
    torch.manual_seed(0)
    dropout = torch.compile(nn.Dropout(0.25), backend="ranvier")
    first, second = (dropout(torch.ones(512, 512)) == 0 for _ in range(2))
    assert abs(first.float().mean() - 0.25) < 0.005
    assert abs((first & second).float().mean() - 0.25**2) < 0.0025
    for mask in first.float(), first.float().T:
        assert (mask.mean(1) - 0.25).abs().max() < 0.1
        assert (torch.corrcoef(mask) - torch.eye(512)).abs().max() < 0.27
