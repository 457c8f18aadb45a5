"""What a backward pass computes again, so that the forward pass need not store it."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ranvier.torch
from tests.pytorch.support import assert_same


class Attention(nn.Module):
    def __init__(self, queries, keys, width, **options):
        super().__init__()
        self.tensors = nn.ParameterList(torch.randn(1, 2, length, width) for length in (queries, keys, keys))
        self.options = options

    def forward(self, target):
        return (F.scaled_dot_product_attention(*self.tensors, **self.options) * target).sum()


class Stack(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32)) for _ in range(8))
        self.layers, self.checkpointed = nn.ModuleList(layers), checkpointed

    def forward(self, x):
        for layer in self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x))
        return x.square().mean()


def trained(model, x, compiler_args=None):
    """The package of one step, after comparing the step with eager PyTorch's."""

    def step_of(model):
        optimizer = optim.SGD(model.parameters(), lr=1.0)

        def step(x):
            loss = model(x)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step, optimizer

    twin = copy.deepcopy(model)
    step, optimizer = step_of(model)
    compiled = ranvier.torch.compile_step(step, model, optimizer, compiler_args=compiler_args)
    assert_same(compiled(x), step_of(twin)[0](x))
    assert_same(dict(model.state_dict()), dict(twin.state_dict()))
    (package,) = compiled.packages
    return package


def with_rows_that_see_nothing():
    seen = torch.rand(130, 300, generator=torch.Generator().manual_seed(0)) < 0.5
    seen[::7] = False
    return seen


def as_numbers(seen):
    return torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)


@pytest.mark.parametrize("flags", ["--target trn1", "--target trn2 --lnc 2"])
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (130, 300, {}),
        (640, 640, {"is_causal": True}),
        (130, 300, {"attn_mask": with_rows_that_see_nothing()}),
        (130, 300, {"attn_mask": as_numbers(with_rows_that_see_nothing())}),
        pytest.param(4700, 4700, {"is_causal": True}, marks=pytest.mark.slow),
        (3, 9001, {"scale": 0.7}),
    ],
    ids=["plain", "causal", "masked", "masked by the lowest float", "long and causal", "long"],
)
def test_attention_is_differentiated_from_its_log_sums(queries, keys, options, flags):
    trained(Attention(queries, keys, 16, **options), torch.randn(1, 2, queries, 16), flags)


def test_a_checkpoint_saves_memory():
    x = torch.randn(2048, 32)
    plain, checkpointed = (trained(Stack(choice), x).program.hbm_peak_bytes for choice in (False, True))
    assert checkpointed < 0.6 * plain
