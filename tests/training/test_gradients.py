"""Each backward rule, at settings that reach its branches."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.pytorch.support import assert_same
from tests.training.gradients import compiled, gradients_of

IMAGE, LINE, HEADS = (2, 4, 7, 6), (2, 4, 9), (2, 4, 5, 3)
CLASSES = torch.tensor([[0, 3, 1] * 3, [2, -100, 3] * 3])


def case(function, *shapes, **settings):
    return partial(function, **settings), shapes


def slow(*arguments, **settings):
    return pytest.param(*case(*arguments, **settings), marks=pytest.mark.slow)


CASES = [
    case(functional.conv2d, IMAGE, (6, 2, 3, 2), (6,), stride=(2, 3), padding=(2, 0), dilation=(2, 1), groups=2),
    case(functional.conv_transpose1d, LINE, (4, 3, 3), stride=2, padding=2, output_padding=2, dilation=3, groups=2),
    case(functional.scaled_dot_product_attention, HEADS, (2, 2, 6, 3), (2, 2, 6, 3), enable_gqa=True, scale=0.3),
    case(functional.avg_pool2d, IMAGE, kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True),
    case(functional.interpolate, IMAGE, size=(5, 11), mode="bilinear"),
    slow(functional.conv3d, (1, 2, 4, 5, 3), (2, 1, 2, 2, 1), stride=2, groups=2),
    slow(functional.max_pool2d, IMAGE, kernel_size=3, stride=2, padding=1, dilation=(1, 2), ceil_mode=True),
    slow(lambda x: functional.max_pool1d(x.relu() + 0.1 * x.floor(), 3, 1), LINE),
    slow(functional.avg_pool2d, IMAGE, kernel_size=100_000, ceil_mode=True),
    slow(functional.max_pool2d, IMAGE, kernel_size=100_000, ceil_mode=True),
    slow(functional.avg_pool2d, IMAGE, kernel_size=17, stride=2, padding=8),
    slow(functional.avg_pool3d, IMAGE, kernel_size=2, stride=3, divisor_override=5),
    slow(functional.adaptive_avg_pool2d, IMAGE, output_size=(3, 4)),
    slow(functional.adaptive_avg_pool2d, IMAGE, output_size=(1, 2)),
    slow(functional.adaptive_max_pool2d, IMAGE, output_size=(3, 4)),
    slow(functional.interpolate, IMAGE, scale_factor=2),
    slow(functional.interpolate, IMAGE, scale_factor=1.7, mode="nearest-exact"),
    slow(functional.interpolate, IMAGE, scale_factor=0.6, mode="bicubic", antialias=True),
    slow(functional.interpolate, LINE, scale_factor=3, mode="linear", align_corners=True),
    slow(functional.pad, IMAGE, pad=(2, -1, 0, 3), mode="replicate"),
    slow(functional.pad, LINE, pad=(3, -10), mode="replicate"),
    slow(functional.grid_sample, IMAGE, (2, 3, 5, 2), align_corners=False),
    slow(functional.grid_sample, IMAGE, (2, 3, 5, 2), mode="bicubic", align_corners=False),
    slow(lambda x: torch.segment_reduce(x, "max", lengths=torch.tensor([2, 1, 4])), (7, 3)),
    slow(functional.bilinear, (5, 3), (5, 4), (2, 3, 4)),
    slow(functional.softmax, LINE, dim=1),
    slow(functional.layer_norm, LINE, normalized_shape=(4, 9)),
    slow(functional.instance_norm, IMAGE),
    slow(lambda x, weight: functional.batch_norm(x, torch.arange(4.0), torch.arange(4.0) + 1, weight), IMAGE, (4,)),
    slow(lambda x: functional.nll_loss(x, CLASSES, torch.arange(4.0), reduction="none"), LINE),
    slow(lambda x: functional.cross_entropy(x, CLASSES, torch.arange(4.0)), LINE),
    slow(lambda table: functional.embedding(CLASSES.clamp(min=0), table, padding_idx=3), (5, 3)),
    slow(lambda x, source: x.masked_scatter(x > 0, source), (3, 4), (15,)),
    slow(lambda direction, gain: torch._weight_norm(direction, gain, 0), LINE, (2, 1, 1)),
    slow(torch.cdist, LINE, (2, 3, 9), p=3),
    slow(lambda a: (a.det(), a.mT.det(), a.slogdet().logabsdet), (2, 3, 3)),
    slow(functional.pdist, (5, 3)),
    slow(functional.softshrink, LINE),
    slow(functional.hardshrink, LINE),
]


@pytest.mark.parametrize(("function", "shapes"), CASES)
def test_gradients_match_eager(function, shapes):
    gradients, tensors = gradients_of(function), [torch.randn(shape) for shape in shapes]
    assert_same(compiled(gradients)(*tensors), gradients(*tensors), 1e-4)
