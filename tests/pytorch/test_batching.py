"""`dynamic_batch`, `DataParallel` and placement."""

import io

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier.runtime import adapters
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
    inputs = torch.randn(4, 3, 4), torch.randn(4, 3, 1)
    assert_same(parallel(*inputs), weighted(*inputs))
    inputs = torch.randn(2, 6, 4), torch.randn(2, 6, 1)
    assert_same(ranvier.torch.DataParallel(traced, ["nc:0", 1], dim=1)(*inputs), weighted(*inputs))
    assert_same(ranvier.torch.DataParallel(traced, dim=1)(*inputs), weighted(*inputs))


def reloaded(module):
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))


SEEN_IN_THE_GRAPH = {
    "softmax": lambda x: x.softmax(0),
    "centred": lambda x: x - x.mean(0),
    "scaled": lambda x: x / x.max(),
    "running": lambda x: x.t().cumsum(1).t(),
    "similar": lambda x: (x @ x.T) @ x,
}
SEEN_BY_RUNNING = {
    "size": lambda x: x / len(x),
    "position": lambda x: x + torch.arange(len(x))[:, None],
    "first": lambda x: x - x[0],
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", SEEN_IN_THE_GRAPH | SEEN_BY_RUNNING)
def test_samples_that_affect_each_other_are_refused(name, batch):
    traced = ranvier.torch.trace((SEEN_IN_THE_GRAPH | SEEN_BY_RUNNING)[name], torch.ones(batch, 3))
    for module in [reloaded(traced), traced] if name in SEEN_IN_THE_GRAPH else [traced]:
        for enable in ranvier.torch.DataParallel, ranvier.torch.dynamic_batch:
            with pytest.raises(ValueError, match="affect each other"):
                enable(module)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_batch_is_followed_through_attention_and_norms(batch):
    attention = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.InstanceNorm1d(2), attention).eval(), torch.randn(3, 2, 4)
    traced = ranvier.torch.trace(model, x[:batch])
    with torch.no_grad():
        for module in reloaded(traced), traced:
            assert_same(ranvier.torch.dynamic_batch(module)(x), model(x))


def test_modules_run_on_the_cores_that_are_named(traced, monkeypatch):
    cores, launch, inputs = [], adapters.NumPy.launch, (torch.ones(2, 3, 4), torch.ones(2, 3, 1))
    monkeypatch.setattr(adapters.NumPy, "launch", lambda self, *args: cores.append(self.core) or launch(self, *args))
    with ranvier.torch.neuron_cores_context(2, 2):
        pair = reloaded(traced)
    ranvier.torch.set_neuron_cores(nn.Sequential(traced), 1)
    for module in pair, pair, pair, traced:
        module(*inputs)
    assert cores == [2, 3, 2, 1]
    ranvier.torch.DataParallel(traced, [0, "nc:3"])(torch.ones(4, 3, 4), torch.ones(4, 3, 1))
    assert sorted(cores[4:]) == [0, 3]
    with pytest.raises(ValueError, match="no-such-core"):
        ranvier.torch.set_neuron_cores(traced, 3, 2)
