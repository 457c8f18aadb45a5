"""The masks, pages and cache writes of language models, at sizes that fill no tile."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing

CHIPS = ["--target trn1", "--lnc 1", "--lnc 2"]


def halves(*shape):
    return torch.randn(shape).bfloat16()


def padded_causal(query, keys, values, is_token, offset=0):
    behind = torch.arange(query.shape[2])[:, None] + offset >= torch.arange(keys.shape[2])
    return F.scaled_dot_product_attention(query, keys, values, behind & is_token[:, None, None])


def assert_near(traced, function, *inputs):
    expected = function(*(x.float() if x.is_floating_point() else x for x in inputs))
    torch.testing.assert_close(traced(*inputs).float(), expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("length", [200, 1700])
def test_padding_under_a_causal_mask(chip, length):
    torch.manual_seed(0)
    inputs = *halves(3, 2, 4, length, 32), torch.arange(length) >= torch.tensor([[0], [150]])
    traced = ranvier.torch.trace(padded_causal, inputs, compiler_args=chip)
    assert_near(traced, padded_causal, *inputs)
    assert length < 512 or "affine_select" in traced.package.source


@pytest.mark.parametrize("chip", CHIPS)
def test_a_chunk_at_a_given_offset(chip):
    torch.manual_seed(0)
    inputs = halves(1, 4, 130, 32), *halves(2, 1, 4, 900, 32), torch.arange(900)[None] > 20
    traced = ranvier.torch.trace(padded_causal, (*inputs, torch.tensor(0)), compiler_args=chip)
    for offset in 0, 333, 770:
        assert_near(traced, padded_causal, *inputs, torch.tensor(offset))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("batch", "pages", "page"), [(3, 50, 64), (5, 7, 48), (2, 260, 8)])
def test_pages_are_read_once_and_in_place(chip, batch, pages, page):
    def step(query, keys, values, table, position):
        keys, values = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (keys, values))
        visible = torch.arange(pages * page) <= position[:, None]
        return F.scaled_dot_product_attention(query, keys, values, visible[:, None, None], enable_gqa=True)

    torch.manual_seed(0)
    table, position = torch.randperm(2 * batch * pages).view(-1, pages)[:batch], torch.randint(pages * page, (batch,))
    inputs = 3 * halves(batch, 8, 1, 128), *halves(2, 2 * batch * pages, page, 2, 128), table, position
    traced = ranvier.torch.trace(step, inputs, compiler_args=chip)
    assert_near(traced, step, *inputs)
    assert timing.profile(traced.package).hbm_bytes < 1.5 * inputs[1].nbytes


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(2, 3, 301, 40))

    def forward(self, new, offset):
        self.keys.index_copy_(2, torch.arange(new.shape[2]) + offset, new)
        return offset + 1


@pytest.mark.parametrize("chip", CHIPS)
def test_a_run_of_slots_is_written_whole_or_not_at_all(chip):
    torch.manual_seed(0)
    cache, new = Cache(), torch.randn(2, 3, 37, 40)
    traced = ranvier.torch.trace(cache, (new, torch.tensor(0)), compiler_args=chip)
    for offset in map(torch.tensor, (0, 264, 101)):
        traced(new + offset, offset), cache(new + offset, offset)
    for offset in map(torch.tensor, (265, -1, 2**32)):
        with pytest.raises(IndexError):
            traced(new, offset)
    assert torch.equal(traced.state_dict()["keys"], cache.keys)


def test_a_window_that_shifts_its_positions_still_skips_tiles():
    def sliding(query, keys, values):
        places = torch.arange(1500) + 7
        seen = (places <= places[:, None]) & (places > places[:, None] - 200)
        return F.scaled_dot_product_attention(query, keys, values, seen)

    torch.manual_seed(0)
    inputs = tuple(halves(3, 1, 2, 1500, 32))
    traced = ranvier.torch.trace(sliding, inputs, compiler_args="--lnc 1")
    assert_near(traced, sliding, *inputs)
    assert "range_select" in traced.package.source


@pytest.mark.parametrize("chip", CHIPS)
def test_two_biases_of_the_scores(chip):
    def biased(query, keys, values, by_row, by_column):
        return F.scaled_dot_product_attention(
            query, keys, values, (by_row[..., None] + by_column[..., None, :]).flatten(-2)
        )

    torch.manual_seed(0)
    inputs = *torch.randn(3, 1, 3, 23 * 31, 16), torch.randn(1, 3, 23 * 31, 23), torch.randn(1, 3, 23 * 31, 31)
    traced = ranvier.torch.trace(biased, inputs, compiler_args=chip)
    torch.testing.assert_close(traced(*inputs), biased(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("low", "high", "skips"), [(-900, 0, True), (-70, 70, True), (5, 300, False)])
def test_the_lowest_float_skips_tiles_only_if_every_query_sees_a_key(low, high, skips):
    def by_hand(query, keys, values):
        ahead = torch.arange(900) - torch.arange(900)[:, None]
        seen = ahead.abs() <= high if low == -high else (ahead >= low) & (ahead <= high)
        mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
        return (query @ keys.mT / 4 + mask).softmax(-1) @ values

    torch.manual_seed(0)
    inputs = tuple(torch.randn(3, 1, 2, 900, 16))
    traced = ranvier.torch.trace(by_hand, inputs, compiler_args="--lnc 1")
    torch.testing.assert_close(traced(*inputs), by_hand(*inputs), rtol=1e-4, atol=1e-5)
    assert ("range_select" in traced.package.source) == skips


def test_an_inverted_permutation_needs_no_check_that_would_copy_the_cache():
    class Routed(Cache):
        def forward(self, new, offset):
            super().forward(new, torch.tensor(3))
            order = self.keys[0, 0, 3].argsort()
            inverse = torch.empty_like(order)
            inverse[order] = torch.arange(40)
            return new[0, 0, 0][inverse]

    torch.manual_seed(0)
    model, inputs = Routed(), (torch.randn(2, 3, 2, 40), torch.tensor(0))
    traced = ranvier.torch.trace(model, inputs, compiler_args="--lnc 1")
    assert torch.equal(traced(*inputs), model(*inputs))
    assert timing.profile(traced.package).hbm_bytes < model.keys.nbytes / 2


@pytest.mark.parametrize("chip", CHIPS)
def test_a_known_slice_of_a_cache_is_stored_plainly_and_read_back(chip):
    class Filled(Cache):
        def forward(self, x, weight):
            before = self.keys[:, :, 100:140].sum(2)
            self.keys[:, :, 120:157] = x @ weight + self.keys[:, :, 110:147]
            self.keys[:, :, :37] = x @ weight
            return before, self.keys[:, :, 30:130].sum(2)

    torch.manual_seed(0)
    model, inputs = Filled(), (torch.randn(2, 3, 37, 16), torch.randn(16, 40))
    traced = ranvier.torch.trace(model, inputs, compiler_args=chip)
    for _ in range(2):
        torch.testing.assert_close(traced(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(traced.state_dict()["keys"], model.keys, rtol=1e-4, atol=1e-4)
    assert "vector_offset" not in traced.package.source
