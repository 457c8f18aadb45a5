"""Indices that come from a sort or from another gather, as a mixture of experts has them."""

import torch

import ranvier.torch


def compiled(function, *arguments):
    traced = ranvier.torch.trace(function, arguments, compiler_args="--target trn2 --lnc 1")
    torch.testing.assert_close(traced(*arguments), function(*arguments), rtol=0, atol=0)
    return traced.package.source


def test_the_positions_of_a_sort_need_no_search_for_collisions():
    def undo(keys, other):
        order = keys.sort(stable=True)[1]
        return torch.zeros_like(order).index_put((order if other is None else other,), torch.arange(len(order)))

    torch.manual_seed(0)
    keys, shuffled = torch.randn(300), torch.randperm(300)
    known, unknown = compiled(lambda keys: undo(keys, None), keys), compiled(undo, keys, shuffled)
    assert not any("index_put" in part and "rows for" in part for part in known.split("\n\n\n"))
    assert any("index_put" in part and "rows for" in part for part in unknown.split("\n\n\n"))


def test_rows_of_rows_are_gathered_once():
    torch.manual_seed(0)
    arguments = torch.randn(50, 512), torch.randint(-50, 50, (70,)), torch.randint(70, (33,))
    assert compiled(lambda x, first, second: x[first][second], *arguments).count("[[512, 33]") == 2


def test_many_elements_of_a_small_table_are_picked_on_chip():
    torch.manual_seed(0)
    for table in torch.randn(100), torch.randint(-(2**31), 2**31, (100,), dtype=torch.int32), torch.rand(7) < 0.5:
        source = compiled(lambda x, index: x[index], table, torch.randint(-len(table), len(table), (1280,)))
        assert "nc_n_gather" in source and "vector_offset" not in source
