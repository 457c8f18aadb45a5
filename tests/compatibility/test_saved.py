"""Files that earlier releases saved. They are never saved again: a new format adds a folder."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ranvier
import ranvier.torch
from tests.compatibility.models import Reader, filled, ramp
from tests.pytorch.support import assert_same
from tests.support.run import assert_close


@pytest.fixture(params=[1])
def saved(request):
    return Path(__file__).parent / f"format_{request.param}"


def test_a_package_with_a_loop_and_a_branch(saved):
    package, x, wide = ranvier.load(saved / "control.rvr"), np.float32([1, 2, 4, -1]), np.int64([2**40 + 1, -3])
    looped, doubled = package.run(x, np.int32(3), np.True_, wide)
    assert looped.tolist() == [-27, -2, 0.5, 8]
    assert doubled.tolist() == [2**41 + 2, -6]
    assert package.run(x, np.int32(1), np.False_, wide)[0].tolist() == [-2, 2, -2, 3]


def test_a_package_takes_new_weights(saved):
    package, model, x = ranvier.load(saved / "linear.rvr"), filled(nn.Linear(5, 3)), ramp(2, 5)
    assert_close(package.run(x.numpy())[0], model(x).detach().numpy())
    package.replace_weights({name: weight.numpy() for name, weight in filled(model, phase=1).state_dict().items()})
    assert_close(package.run(x.numpy())[0], model(x).detach().numpy())


@pytest.mark.parametrize("load", [ranvier.torch.load, torch.jit.load])
def test_a_traced_module_goes_on_from_its_state(saved, load):
    traced, model, tokens = load(saved / "reader.pt"), filled(Reader()), torch.arange(9)[None]
    with torch.no_grad():
        model(tokens, ramp(4))
        assert_same(traced(10 - tokens, scale=ramp(4, phase=1)), model(10 - tokens, ramp(4, phase=1)))


@pytest.mark.parametrize("rows", [2, 3])
def test_buckets(saved, rows):
    assert_same(ranvier.torch.load(saved / "buckets.pt")(ramp(rows, 5)), filled(nn.Linear(5, 3))(ramp(rows, 5)))
