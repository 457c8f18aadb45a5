"""`dynamic_batch` and `DataParallel`."""

import pytest
import torch
from torch import nn

import ranvier.torch
from tests.pytorch.support import assert_same


def weighted(x, weight):
    return (x * weight).sum(-1)


@pytest.fixture
def traced():
    return ranvier.torch.trace(weighted, (torch.ones(2, 3, 4), torch.ones(2, 3, 1)))


def test_any_batch_runs_also_after_saving(traced, tmp_path):
    assert ranvier.torch.dynamic_batch(traced) is traced
    torch.jit.save(traced, tmp_path / "model.pt")
    for module in traced, torch.jit.load(tmp_path / "model.pt"):
        for batch in 1, 2, 5:
            inputs = torch.randn(batch, 3, 4), torch.randn(batch, 3, 1)
            assert_same(module(*inputs), weighted(*inputs))
    with pytest.raises(ValueError, match="same batch"):
        traced(torch.ones(3, 3, 4), torch.ones(2, 3, 1))
    with pytest.raises(ValueError, match=r"x is float32\[3, 3, 5\]"):
        traced(torch.ones(3, 3, 5), torch.ones(3, 3, 1))


def test_a_recurrent_state_is_joined_on_its_own_batch_axis():
    model, x = nn.GRU(3, 4, batch_first=True, bidirectional=True), torch.randn(5, 2, 3)
    assert_same(ranvier.torch.dynamic_batch(ranvier.torch.trace(model, x[:2]))(x), model(x))


def test_an_output_without_a_batch_axis_is_refused():
    traced = ranvier.torch.dynamic_batch(ranvier.torch.trace(lambda x: x.sum(0), torch.ones(2, 2)))
    with pytest.raises(ValueError, match="output 0 has no batch axis"):
        traced(torch.ones(4, 2))


def test_data_parallel(traced, monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "2-4")
    parallel, inputs = ranvier.torch.DataParallel(traced), (torch.randn(7, 3, 4), torch.randn(7, 3, 1))
    assert_same(parallel(*inputs), weighted(*inputs))
    assert (parallel.num_workers, parallel.split_size) == (6, 2)
    parallel.disable_dynamic_batching()
    with pytest.raises(ValueError, match="Pass 6"):
        parallel(*inputs)
    inputs = torch.randn(2, 6, 4), torch.randn(2, 6, 1)
    assert_same(ranvier.torch.DataParallel(traced, ["nc:0", 1], dim=1)(*inputs), weighted(*inputs))
