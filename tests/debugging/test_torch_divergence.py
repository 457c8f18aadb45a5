"""`trace(verify=True)` names the layer at fault."""

import pytest
import torch
from torch import nn

import ranvier
from ranvier import compiler
from ranvier.torch import trace


class Fickle(nn.Module):
    def forward(self, x):
        return x * (2 if type(x) is not torch.Tensor else 3)


def net(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Sequential(nn.ReLU(), middle), nn.Linear(16, 4)).eval()


def test_a_wrong_kernel_is_named(monkeypatch):
    emit = compiler.module_text
    monkeypatch.setattr(compiler, "module_text", lambda *args: emit(*args).replace("nl.tanh", "nl.sigmoid"))
    with pytest.raises(ranvier.Error, match=r"first divergence: aten::tanh \(1\.1.*\n  in kernel"):
        trace(net(nn.Tanh()), torch.randn(3, 8), compiler_args="--no_cache", verify=True)


def test_a_layer_that_traces_differently_is_named():
    with pytest.raises(ranvier.Error, match=r"first divergence: aten::mul \(1\.1, .*test_torch_divergence.py:\d+\)"):
        trace(net(Fickle()), torch.randn(3, 8), verify=True)
