"""Random stacks of layers, cut into slices and paired wherever that can be done, against eager PyTorch."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from tests.support.run import assert_close

CHIPS = ["inf2 --lnc 1", "trn2 --lnc 1", "trn2 --lnc 2"]
LAYERS = "linear linear linear norm softmax attention by_place mix conv pool pad crop turn add keep".split()  # noqa: SIM905


class Stack(nn.Module):
    """On a tensor of a batch, places and channels. Its weights are made on the first call."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.weights = seed, nn.ParameterList()

    def forward(self, x):
        rng, earlier, kept, made = random.Random(self.seed), [x], [], iter(list(self.weights))

        def weight(*shape):
            if (known := next(made, None)) is None:
                self.weights.append(known := nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5))
            return known

        for layer in rng.choices(LAYERS, k=rng.randint(5, 12)):
            if layer == "keep":
                kept.append(x + 1)
            elif layer == "add":
                x = x + rng.choice([each for each in earlier if each.shape == x.shape])
            else:
                x = apply(layer, x, weight, rng)
            earlier.append(x)
        return x, *kept


def apply(layer, x, weight, rng):
    _, places, channels = x.shape
    width = rng.choice([24, 64, 128, 136, 256, 300])
    match layer:
        case "linear":
            return rng.choice([torch.tanh, torch.relu, F.gelu, torch.neg])(F.linear(x, weight(width, channels)))
        case "norm":
            return F.layer_norm(x, [channels], weight(channels), eps=0.01)
        case "softmax":
            return x.softmax(-1) * channels**0.5
        case "attention":
            heads = (F.linear(x, weight(width, channels)).unflatten(-1, (2, -1)).transpose(1, 2) for _ in "qkv")
            return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        case "by_place":
            return torch.einsum("bpc,pkc->bpk", x, weight(places, 24, channels))
        case "mix":
            return weight(rng.choice([16, 70]), places) @ x
        case "conv":
            return F.conv1d(x.mT, weight(width, channels, 3) / channels**0.5, padding=1).mT.relu()
        case "pool":
            return F.max_pool1d(x.mT, 2, ceil_mode=True).mT
        case "pad":
            return F.pad(x, (0, rng.choice([0, 8]), rng.choice([0, 2]), 3))
        case "crop":
            return x[:, places // 5 :]
    return x.mT


@pytest.mark.usefixtures("eager_to_pair")
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 300))])
def test_a_random_stack_gives_eagers_values(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = torch.randn(rng.choice([2, 3, 4, 5, 6, 8, 11]), rng.choice([7, 49, 128, 131]), rng.choice([40, 128, 200]))
    model = Stack(seed).eval()
    with torch.no_grad():
        expected = model(x)
    flags = f"--target {CHIPS[seed % 3]} --max-instructions {rng.choice([2000, 100_000, 100_000])} --no_cache"
    traced = ranvier.torch.trace(model, (x,), compiler_args=flags)
    for actual, wanted in zip(traced(x), expected, strict=True):
        assert_close(actual, wanted, 1e-4)
