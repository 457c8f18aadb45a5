"""`analyze`, and running on the host what the user allows to."""

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import Notice
from ranvier.torch import PartitionerConfig
from tests.pytorch.support import assert_same


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(4, 4), nn.Linear(4, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        y = self.before(x).tanh()
        values = torch.linalg.eigvals(y @ y.T).abs().sort().values
        self.calls += 1
        return self.after(values) + self.calls, y[y > 0] * 2


def test_analyze_lists_each_operator():
    report = ranvier.torch.analyze(Spectrum(), torch.randn(4, 4))
    assert report["supported_operators"]["aten::linear"] == 2
    failures = {failure["kind"]: failure for failure in report["unsupported_operators"]}
    assert set(failures) == {"aten::linalg_eigvals"}
    assert f"{__file__}:{Spectrum.forward.__code__.co_firstlineno + 2}" in failures["aten::linalg_eigvals"]["call"]
    supported = sum(report["supported_operators"].values())
    assert report["support_percentage"] == f"{100 * supported / (supported + 1):.2f}%"


def test_fallback_says_what_ran_where_and_saves_as_one_module(tmp_path):
    model, x = Spectrum(), torch.randn(4, 4)
    with pytest.warns(Notice, match=r"(?s)in 2 subgraphs.*host CPU.*linalg_eigvals.*test_fallback\.py"):
        traced = ranvier.torch.trace(model, x, partitioner_config=PartitionerConfig())
    assert len(traced.packages) == 2
    assert_same(traced(x), model(x))
    torch.jit.save(traced, tmp_path / "model.pt")
    assert_same(torch.jit.load(tmp_path / "model.pt")(-x), model(-x))


def test_named_ops_run_on_the_host_with_their_weights():
    first, second = (nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)) for _ in range(2))
    ids, config = torch.tensor([1, 8]), PartitionerConfig(ops_to_partition={"aten::embedding"})
    with pytest.warns(Notice, match="aten::embedding"):
        traced = ranvier.torch.trace(first, ids, partitioner_config=config)
    assert set(traced.package.weight_types) == {"1.weight", "1.bias"}
    ranvier.torch.replace_weights(traced, second)
    assert_same(traced(ids), second(ids))


@pytest.mark.parametrize(
    "limit", [{"model_support_percentage_threshold": 0.9}, {"min_subgraph_size": 5}, {"max_subgraph_count": 1}]
)
def test_a_breached_limit_is_a_value_error(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        ranvier.torch.trace(Spectrum(), torch.randn(4, 4), partitioner_config=PartitionerConfig(**limit))
