"""Sorts, top-k and reads of rows by number, on the strict simulator and against eager PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ranvier.torch
from ranvier import timing
from tests.pytorch.support import check

CHIPS = ("--target trn1", "--target trn2 --lnc 1", "--target trn2 --lnc 2")
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def awkward(shape, dtype):
    """Many ties, neighbours in the last bit, and each extreme."""
    if dtype in INTEGERS:
        low, high = max(torch.iinfo(dtype).min, -(2**31)), min(torch.iinfo(dtype).max, 2**31 - 1)
        pool = torch.cat([torch.tensor([low, low + 1, 0, 1, high - 1, high]), torch.randint(low, high, (40,))])
    else:
        limits, some = torch.finfo(dtype), torch.randn(20).to(dtype)
        special = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, limits.max, limits.min, limits.tiny]
        pool = torch.cat([torch.tensor(special, dtype=dtype), some, some.nextafter(some + 1)])
    return pool.to(dtype)[torch.randint(len(pool), shape)]


def assert_leaders(x, k, largest, flags, dim=-1):
    traced = ranvier.torch.trace(lambda x: x.topk(k, dim, largest), x, compiler_args=flags)
    values, positions = traced(x)
    expected = x.sort(dim=dim, descending=largest, stable=True)
    assert torch.equal(positions, expected.indices.narrow(dim, 0, k))
    torch.testing.assert_close(values, expected.values.narrow(dim, 0, k), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=25)
@given(st.data(), st.sampled_from(FLOATS + INTEGERS), st.booleans(), st.sampled_from(CHIPS))
def test_top_k_is_a_stable_sort_cut_short(data, dtype, largest, flags):
    torch.manual_seed(0)
    shape = data.draw(st.sampled_from([(1, 5), (3, 9), (130, 17), (2, 3, 70), (1, 700), (5, 1031), (1, 9001)]))
    k = data.draw(st.sampled_from([k for k in (2, 7, 8, 21, shape[-1]) if k <= min(shape[-1], 1100)]))
    assert_leaders(awkward(shape, dtype), k, largest, flags)


@pytest.mark.parametrize("flags", CHIPS)
def test_top_k_along_an_outer_axis(flags):
    assert_leaders(awkward((40, 6, 5), torch.float32), 11, True, flags, dim=0)


def test_sampling_from_a_vocabulary_takes_one_launch_and_reads_it_once():
    logits = torch.randn(4, 50257).bfloat16()
    profile = timing.profile(ranvier.torch.trace(lambda x: x.float().topk(50), logits).package)
    assert sum(run.times for run in profile.runs) == 1
    assert profile.latency_ns < 400_000


@pytest.mark.parametrize("flags", CHIPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_elements_are_picked_within_their_rows(flags, dtype):
    x, index = (100 * torch.randn(3, 50, 131)).to(dtype), torch.randint(50, (3, 7, 131))
    assert "nc_n_gather" in check(lambda x, index: x.gather(1, index), x, index, compiler_args=flags).package.source


class Routed(nn.Module):
    def __init__(self, experts, depth, width, transposed):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(experts, *((width, depth) if transposed else (depth, width))))
        self.transposed = transposed

    def forward(self, x, chosen):
        weights = self.weights[chosen]
        return x @ (weights.mT if self.transposed else weights)


@settings(max_examples=12)
@given(
    st.sampled_from([1, 3, 8]),
    st.sampled_from([1, 5, 130]),
    st.sampled_from([(16, 40), (200, 129), (256, 600)]),
    st.booleans(),
    st.sampled_from(CHIPS),
)
def test_a_product_reads_its_experts_in_place(count, rows, matrix, transposed, flags):
    model, x = Routed(5, *matrix, transposed), torch.randn(count, rows, matrix[0])
    package = check(model, x, torch.randint(5, (count,)), compiler_args=flags).package
    assert "def gather" not in package.source


@pytest.mark.parametrize("flags", CHIPS)
@pytest.mark.parametrize(("batch", "queries", "pages", "page"), [(4, 1, 9, 16), (2, 1, 130, 2), (1, 140, 6, 32)])
def test_attention_reads_its_pages_in_place(flags, batch, queries, pages, page):
    def attend(query, keys, values, table):
        keys, values = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (keys, values))
        return nn.functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)

    pools = torch.randn(2, 11, page, 2, 64)
    query, table = torch.randn(batch, 4, queries, 64), torch.randint(11, (batch, pages))
    assert "def gather" not in check(attend, query, *pools, table, compiler_args=flags).package.source


WRITES = {
    "a prompt into a slot": lambda cache, slot, new: cache.__setitem__((slot, slice(None), slice(0, 40)), new),
    "into the middle": lambda cache, slot, new: cache.__setitem__((slot, slice(None), slice(7, 47)), new),
    "into one layer": lambda cache, slot, new: cache[2].__setitem__((slice(None), slot + 200), new[0, :, :1]),
    "at fixed places": lambda cache, slot, new: cache.__setitem__((1, slice(None), slice(90, 130)), new[0]),
    "along the last rows": lambda cache, slot, new: cache[:, :, -40:].copy_(new),
}


@pytest.mark.parametrize("flags", CHIPS[::2])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_cache_moves_only_its_rows(name, flags):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.randn(4, 3, 500, 64))

        def forward(self, slot, new):
            WRITES[name](self.keys, slot, new)
            return slot + 1

    model, new = Cache(), torch.randn(1, 3, 40, 64)
    traced = ranvier.torch.trace(model, (torch.tensor([0]), new), compiler_args=flags)
    for slot in torch.tensor([[3], [-4]]):
        assert traced(slot, new) == model(slot, new)
        assert torch.equal(traced.keys, model.keys)
    assert timing.profile(traced.package).hbm_bytes < model.keys.nbytes / 5


@pytest.mark.parametrize("flags", CHIPS)
@pytest.mark.parametrize(("shape", "low", "high"), [((1, 9001), -3, 70), ((2, 16384), 0, 127), ((1, 12000), 5, 5)])
@pytest.mark.parametrize("descending", [False, True])
def test_a_long_row_of_few_numbers_is_sorted_by_counting(shape, low, high, descending, flags):
    def ordered(x):
        return tuple(x.clamp(low, high).sort(descending=descending, stable=True))

    x = torch.randint(-20, 150, shape)
    traced = ranvier.torch.trace(ordered, x, compiler_args=flags)
    assert all(map(torch.equal, traced(x), ordered(x)))
    assert timing.profile(traced.package).to_json()["launch_count"] == 1
