"""Each schedule against eager PyTorch, at awkward sizes, on both generations, both core counts and small budgets."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import ranvier.torch
from ranvier.base.dtypes import DType
from ranvier.graph import build
from ranvier.graph.ops import Fn, Window
from tests.backend import cases
from tests.backend.cases import Known, check

FILLED = [1, 2, 3, 7, 31, 127, 128, 129, 257, 513]
sizes, sizes_or_none = st.sampled_from(FILLED), st.sampled_from([*FILLED, 0])
chips = st.sampled_from([{"target": "trn2"}, {"target": "trn1"}, {"target": "trn2", "lnc": 2}])
options = st.builds(
    lambda chip, budget, level: chip | {"max_instructions": budget, "optlevel": level},
    chips,
    st.sampled_from([100_000, 1000]),
    st.sampled_from([2, 1, 3]),
)
floats = st.sampled_from([DType.F32, DType.BF16])
maybe_known = st.sampled_from([tuple, Known])
examples = settings(max_examples=30)


def shapes(least=1, most=3, elements=300_000):
    return st.lists(sizes_or_none, min_size=least, max_size=most).filter(lambda shape: math.prod(shape) <= elements)


@examples
@given(shapes(), st.data(), options, floats)
def test_element_wise_over_a_transposed_and_a_broadcast_operand(shape, data, options, dtype):
    order = data.draw(st.permutations(range(len(shape))))
    check(
        lambda x, y: build.apply(Fn.TANH, build.add(build.transpose(x, order), y)),
        lambda x, y: (x.permute(order) + y).tanh(),
        shape,
        [shape[order[-1]]],
        dtype=dtype,
        **options,
    )


@examples
@given(shapes(2, 2), st.integers(0, 3), st.integers(0, 130), options)
def test_reverse_pad_and_concatenate(shape, low, high, options):
    check(
        lambda x: build.concatenate([build.pad(build.reverse(x, [0, 1]), 2.0, [low, 0], [high, 0]), x], 0),
        lambda x: torch.cat([F.pad(x.flip(0, 1), (0, 0, low, high), value=2.0), x]),
        shape,
        **options,
    )


def test_many_long_rows_reversed():
    check(lambda x: build.reverse(x, [0, 1]), lambda x: x.flip(0, 1), [3, 131, 257], lnc=2)


@examples
@given(shapes(), st.data(), options)
def test_sums_over_any_axes(shape, data, options):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    check(lambda x: build.reduce(Fn.ADD, build.multiply(x, x), axes), lambda x: (x * x).sum(axes), shape, **options)


@examples
@given(shapes(), st.data(), options, floats)
def test_softmax_along_any_axis(shape, data, options, dtype):
    axis = data.draw(st.integers(0, len(shape) - 1))
    check(lambda x: build.softmax(x, axis), lambda x: x.softmax(axis), shape, dtype=dtype, **options)


@examples
@given(sizes_or_none, sizes.filter(lambda size: size > 3), options, floats)
def test_layer_norm(rows, width, options, dtype):
    check(cases.layer_norm, cases.torch_layer_norm, [rows, width], Known([width]), [width], dtype=dtype, **options)


@pytest.mark.parametrize("shape", [(1, 300_007), (3, 131_072), (129, 40_009)])
@pytest.mark.parametrize("budget", [1000, 100_000])
def test_rows_too_long_for_sbuf_are_streamed(shape, budget):
    check(cases.softmax, lambda x: x.softmax(-1), shape, max_instructions=budget, lnc=2)


@examples
@given(sizes_or_none, sizes_or_none, sizes_or_none, maybe_known, options, floats)
def test_matmul_with_bias_and_activation(m, k, n, kind, options, dtype):
    reference = lambda x, weight, bias: F.silu(x @ weight + bias)  # noqa: E731
    check(cases.linear_silu, reference, [m, k], kind([k, n]), kind([n]), dtype=dtype, **options)


@examples
@given(st.sampled_from([2, 5, 131]), sizes, sizes, sizes, options)
def test_batched_matmul_of_transposed_operands(batch, m, k, n, options):
    assume(batch * max(m * k, k * n, m * n) < 400_000)
    check(
        lambda x, y: build.dot_general(x, y, ([0], [2]), ([1], [0])),
        lambda x, y: torch.einsum("kbm,bnk->bmn", x, y),
        [k, batch, m],
        [batch, n, k],
        **options,
    )


@pytest.mark.parametrize("options", [{}, {"max_instructions": 1000}, {"max_instructions": 1000, "lnc": 2}])
def test_a_sum_too_deep_for_sbuf(options):
    check(cases.matmul, torch.matmul, [33, 100_003], [100_003, 17], **options)


def test_a_stationary_operand_that_repeats_along_some_of_its_axes():
    check(
        lambda q, k, v: cases.attention(build.reshape(build.broadcast(q, [1, 5, 3, 8], [1, 3]), [1, 15, 8]), k, v),
        lambda q, k, v: F.scaled_dot_product_attention(q.repeat_interleave(3, 0)[None], k, v),
        [5, 8],
        [1, 9, 8],
        [1, 9, 4],
    )


@examples
@given(
    st.sampled_from([1, 3, 31, 33, 129]),
    st.sampled_from([1, 7, 129]),
    st.lists(st.sampled_from([7, 12, 29]), min_size=1, max_size=2),
    st.fixed_dictionaries({"stride": st.integers(1, 3), "padding": st.integers(0, 3), "dilation": st.integers(1, 2)}),
    st.integers(1, 4),
    st.sampled_from([1, 2]),
    maybe_known,
    options,
)
def test_convolution(channels, features, space, sliding, taps, groups, kind, options):
    check(
        partial(cases.conv, groups=groups, **sliding),
        partial([F.conv1d, F.conv2d][len(space) - 1], groups=groups, **sliding),
        [2, channels * groups, *space],
        kind([features * groups, channels, *[taps] * len(space)]),
        **options,
    )


@pytest.mark.parametrize("options", [{}, {"max_instructions": 1000, "lnc": 2}])
@pytest.mark.parametrize(("groups", "shape"), [(1, (1, 130, 61, 131)), (130, (1, 130, 61, 67)), (1, (1, 64, 3, 4001))])
def test_convolution_of_many_blocks_with_halos(groups, shape, options):
    sliding = {"padding": 1, "groups": groups}
    filters = Known([130, shape[1] // groups, 3, 3])
    check(partial(cases.conv, **sliding), partial(F.conv2d, **sliding), shape, filters, **options)


@pytest.mark.parametrize("kind", [tuple, Known])
def test_thin_convolutions_of_an_odd_batch_share_the_array(kind):
    sliding = {"padding": 1}
    shapes = [19, 3, 60, 61], kind([16, 3, 3, 3])
    check(partial(cases.conv, **sliding), partial(F.conv2d, **sliding), *shapes, dtype=DType.BF16)


@examples
@given(st.sampled_from([1, 5, 129]), st.sampled_from([5, 31, 64]), st.integers(2, 5), st.integers(1, 3), options)
def test_max_pooling(channels, width, size, stride, options):
    window = Window(size, stride, 1, size // 2, size // 2)
    check(
        lambda x: build.reduce_window(Fn.MAXIMUM, x, [Window(), window, window]),
        lambda x: F.max_pool2d(x, size, stride, size // 2),
        [channels, 13, width],
        **options,
    )


def causal(shape):
    return build.greater_equal(build.iota(shape, 1), build.iota(shape, 2))


@examples
@given(st.sampled_from([1, 3]), sizes, sizes, st.sampled_from([1, 7, 64, 129]), sizes, st.booleans(), options, floats)
def test_attention(heads, queries, keys, depth, width, masked, options, dtype):
    check(
        partial(cases.attention, mask=causal if masked else None),
        partial(F.scaled_dot_product_attention, is_causal=masked),
        [heads, queries, depth],
        [heads, keys, depth],
        [heads, keys, width],
        dtype=dtype,
        **options,
    )


def banded(queries, keys, low, high):
    def band(shape):
        ahead = build.subtract(build.iota(shape, 2), build.iota(shape, 1))
        return build.apply(Fn.AND, build.greater_equal(ahead, low), build.less(ahead, high + 1))

    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    return partial(cases.attention, mask=band), partial(
        F.scaled_dot_product_attention, attn_mask=(ahead >= low) & (ahead <= high)
    )


@pytest.mark.parametrize("options", [{"target": "trn1"}, {"lnc": 2}, {"max_instructions": 1000}], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "low", "high"),
    [(700, 700, -700, 0), (515, 900, -130, 77), (640, 640, -5, 0), (400, 800, 1, 900)],
)
def test_a_band_of_keys_skips_the_tiles_outside_it(queries, keys, low, high, options):
    shapes = [2, queries, 32], [2, keys, 32], [2, keys, 48]
    package = check(*banded(queries, keys, low, high), *shapes, dtype=DType.BF16, **options)
    assert ("range_select" if "lnc" in options else "affine_select") in package.source or "max_instructions" in options


@pytest.mark.parametrize("options", [{"target": "trn1"}, {"lnc": 1}])
@pytest.mark.parametrize(
    ("queries", "keys", "low", "high"),
    [(4900, 4900, -4900, 0), (8500, 8500, -200, 0), (300, 9000, -9000, 8700), (4300, 9100, 100, 4900)],
)
def test_a_long_band_goes_in_blocks(queries, keys, low, high, options):
    shapes = [1, queries, 16], [1, keys, 16], [1, keys, 8]
    package = check(*banded(queries, keys, low, high), *shapes, **options)
    assert "range_select" in package.source or "affine_select" in package.source


@pytest.mark.parametrize(
    "shape", [(256, 128), (48, 320), (3, 32, 64), (2, 3, 16, 192), (251, 256), (3, 137, 128)], ids=str
)
def test_a_load_transposes_on_the_way(shape):
    def product(x, weight):
        return build.dot_general(x, weight, ([x.rank - 1], [0]))

    package = check(product, torch.matmul, list(shape), Known([shape[-1], 256]), dtype=DType.BF16, lnc=1)
    assert "dma_transpose" in package.source or shape[-1] % 128


def test_a_kernel_that_loops_on_the_device_loads_plainly():
    options = {"dtype": DType.BF16, "lnc": 1, "max_instructions": 1000}
    source = check(build.dot, torch.matmul, [100, 256, 512], [100, 512, 512], **options).source
    assert "fori_loop" in source and "dma_transpose" not in source


@pytest.mark.parametrize("options", [{}, {"max_instructions": 1000, "target": "trn1"}])
def test_online_softmax_survives_a_wholly_masked_first_block(options):
    seen = torch.arange(9001) >= 6000
    check(
        partial(cases.attention, mask=lambda shape: build.greater_equal(build.iota(shape, 2), 6000)),
        partial(F.scaled_dot_product_attention, attn_mask=seen[None]),
        [1, 130, 16],
        [1, 9001, 16],
        [1, 9001, 24],
        **options,
    )


@examples
@given(sizes, sizes, sizes, options)
def test_gather_and_scatter_of_rows(table_rows, count, width, options):
    picks = np.random.default_rng(0).permutation(table_rows)[:count].astype(np.int32)
    index = torch.from_numpy(picks).long()

    def double_some(table):
        rows = build.gather(table, build.constant(picks), width, width)
        return rows, build.scatter(table, build.constant(picks[::-1]), build.multiply(rows, 2), width)

    check(
        double_some, lambda t: (t[index], t.index_copy(0, index.flip(0), 2 * t[index])), [table_rows, width], **options
    )


@pytest.mark.parametrize("options", [{"target": "trn1"}, {"lnc": 2}, {"max_instructions": 1000}])
@pytest.mark.parametrize("compare", [Fn.GREATER, Fn.GREATER_EQUAL, Fn.LESS, Fn.LESS_EQUAL])
def test_a_select_along_a_diagonal(compare, options):
    def masked(x):
        ahead = build.subtract(build.iota(x.shape, 2), build.iota(x.shape, 1))
        return build.select(build.apply(compare, ahead, build.full(x.shape, 5, ahead.dtype)), x, -3.0)

    ahead = torch.arange(700) - torch.arange(257)[:, None]
    kept = getattr(torch, compare.name.lower())(ahead, 5)
    check(masked, lambda x: torch.where(kept, x, -3.0), [3, 257, 700], **options)


def test_a_scatter_that_moves_up_passes_no_reader_of_its_table():
    picks = torch.tensor([5, 0, 130])

    def updated(keys, values, rows):
        keys.index_copy_(0, picks, rows)
        before = torch.softmax(values, 1) @ keys.T
        values.index_copy_(0, picks, torch.softmax(rows, 1))
        return before, values @ keys.T

    tensors = torch.randn(200, 64), torch.randn(200, 64), torch.randn(3, 64)
    traced = ranvier.torch.trace(lambda *given: updated(*(each.clone() for each in given)), tensors)
    torch.testing.assert_close(traced(*tensors), updated(*tensors), atol=1e-4, rtol=1e-4)
