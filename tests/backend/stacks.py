"""Random stacks of the layers that work on each token by itself, between some that move tokens about."""

import random

import torch
from torch import nn
from torch.nn import functional as F

WIDTHS = (24, 48, 64, 96, 100, 128, 160, 192, 256, 384)
SIDES = (8, 10, 12, 14, 15, 16, 21, 24, 28, 30)


def norm(width, kind=nn.LayerNorm, **options):
    layer = kind(width, **options)
    for parameter, mean in zip(layer.parameters(), (1, 0), strict=False):
        nn.init.normal_(parameter, mean, 0.2)
    return layer


class Step(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def feed_forward(width, normalise, activation, growth=4):
    layers = nn.Sequential(normalise, nn.Linear(width, growth * width), activation, nn.Linear(growth * width, width))
    return Step(lambda x, block: x + block(x), layers)


def gated(width, normalise, shifts=(0, 0)):
    def mix(x, normalise, first, second, last):
        rows = normalise(x).roll(shifts, (1, 2))
        return x + last(first(rows).sigmoid() * second(rows)).roll([-each for each in shifts], (1, 2))

    return Step(mix, normalise, *(nn.Linear(width, width) for _ in range(3)))


def merged(width, result):
    def merge(x, normalise, layer):
        return layer(normalise(torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1)))

    return Step(merge, norm(4 * width), nn.Linear(4 * width, result, bias=False))


def patches(width, size):
    return Step(lambda x, layer: layer(x).permute(0, 2, 3, 1), nn.Conv2d(3, width, size, size))


def random_stack(seed):
    """A model and its input, in float32."""
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    width, height, length, size = choose(WIDTHS), choose(SIDES), choose(SIDES), choose((1, 2, 4))
    x = torch.randn(choose((1, 2, 3, 4, 5, 8)), 3, size * height, size * length)
    layers = [patches(width, size)]
    for _ in range(choose((1, 2, 3, 4))):
        kind = choose((nn.LayerNorm, nn.LayerNorm, nn.RMSNorm))
        normalise = norm(width, kind, eps=choose((1e-5, 1e-12)), elementwise_affine=choose((True, True, False)))
        match choose("ffggmnpds"):
            case "f":
                activation = choose((nn.GELU, nn.SiLU, nn.ReLU, nn.Tanh))()
                layers.append(feed_forward(width, normalise, activation, choose((1, 2, 4))))
            case "g":
                layers.append(gated(width, normalise, (choose((0, 0, 3)), choose((0, 0, -2)))))
            case "m" if height % 2 == length % 2 == 0 and width < 200:
                layers.append(merged(width, width := choose(WIDTHS)))
                height, length = height // 2, length // 2
            case "p":
                layers.append(nn.Sequential(nn.Linear(width, width), normalise, nn.GELU()))
            case "d":
                spatial = nn.Conv2d(width, width, 3, padding=1, groups=width)
                layers.append(Step(lambda x, layer: layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), spatial))
                layers.append(feed_forward(width, normalise, nn.GELU()))
            case "s":
                layers.append(Step(lambda x, layer: F.normalize(layer(x), dim=-1) * 8, nn.Linear(width, width)))
            case _:
                layers.append(normalise)
    layers.append(nn.Linear(width, choose((10, 96, 130))))
    return nn.Sequential(*layers).eval(), x


def assert_as_near_as_eager(traced, model, x):
    """To the float64 result, give or take a factor. The same places must be NaN."""
    actual, eager = traced(x).double(), model(x).detach().double()
    exact = model.double()(x.double()).detach()
    model.to(x.dtype)
    assert torch.equal(actual.isnan(), exact.isnan())
    ours, theirs = ((each - exact).nan_to_num().abs() for each in (actual, eager))
    slack = 1e-4 * exact.nan_to_num().abs().max()
    assert ours.max() <= 3 * theirs.max() + 3 * slack
    assert ours.square().mean().sqrt() <= 1.6 * theirs.square().mean().sqrt() + slack
