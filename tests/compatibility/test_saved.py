"""Files that earlier releases saved. They are never saved again: a new format adds a folder."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ranvier
import ranvier.torch
from tests.compatibility.models import Reader, Total, filled, lookup, ramp, recurrent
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


def resaved(module):
    return io.BytesIO(module.save_to_buffer())


LOADS = [ranvier.torch.load, torch.jit.load, lambda path: ranvier.torch.load(resaved(ranvier.torch.load(path)))]


@pytest.mark.parametrize("load", LOADS)
def test_buckets_go_on_from_their_shared_state_also_when_saved_again(saved, load):
    traced, model = load(saved / "total.pt"), filled(Total()).requires_grad_(False)
    model(ramp(3, 5))
    assert_same(traced(ramp(2, 5)), model(ramp(2, 5)))
    assert_same(torch.jit.load(resaved(traced))(ramp(3, 5)), model(ramp(3, 5)))


def test_a_package_goes_on_from_its_state(saved):
    model = filled(Total()).requires_grad_(False)
    model(ramp(3, 5))
    assert_close(ranvier.load(saved / "total.rvr").run(ramp(2, 5).numpy())[0], model(ramp(2, 5)).numpy())


@pytest.mark.parametrize("load", LOADS)
def test_aliased_state_and_written_inputs(saved, load):
    written = torch.ones(2)
    pair, state = load(saved / "carried.pt")(torch.ones(3), written=written)
    assert_same([pair, state.clone()], [torch.complex(torch.ones(3), ramp(3) + 1), ramp(3) + 2])
    assert written.tolist() == [2, 2]


@pytest.mark.parametrize("load", LOADS)
def test_state_that_a_preprocessor_cuts(saved, load):
    assert load(saved / "cut.pt")(torch.ones(3))[1].tolist() == [12, 11, 11, 10]


@pytest.mark.parametrize("load", LOADS)
def test_weights_on_the_host_and_a_dynamic_batch(saved, load):
    ids, x = torch.tensor([0, 3]), ramp(5, 2, 3)
    assert_same(load(saved / "lookup.pt")(ids), lookup()(ids))
    assert_same(load(saved / "batched.pt")(x), recurrent()(x))


def test_random_numbers_follow_the_seed(saved):
    traced, drawn = ranvier.torch.load(saved / "dropout.pt"), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        drawn.append(traced(torch.ones(64)).tolist())
    assert drawn[0] == drawn[1] != drawn[2] and set(drawn[0]) == {0, 2}


def test_a_module_inside_another(saved):
    x = ramp(2, 5)
    assert_same(torch.jit.load(saved / "nested.pt")(x), filled(nn.Linear(5, 3))(x).relu())
    with pytest.raises(ranvier.InputError, match=r"open it with torch\.jit\.load"):
        ranvier.torch.load(saved / "nested.pt")
    assert ranvier.load(saved / "nested.pt").inputs[0].shape == (2, 5)


def test_damage_to_a_weight_is_found(saved):
    data = bytearray((saved / "lookup.pt").read_bytes())
    data[data.index(ranvier.torch.load(saved / "lookup.pt").packages[0].packed_weights()[0].tobytes())] ^= 1
    with pytest.raises(ranvier.InputError, match="damaged-package"):
        ranvier.torch.load(io.BytesIO(data))


def test_format_1_stays_off_a_device_also_when_saved_again():
    old = ranvier.load(Path(__file__).parent / "format_1" / "linear.rvr")
    for package in old, ranvier.Package.from_bytes(old.to_bytes()):
        package.run(ramp(2, 5).numpy(), strict=True)
        with pytest.raises(ranvier.InputError, match="compile or trace it again"):
            package.run(ramp(2, 5).numpy(), device="neuron")
        with pytest.raises(ranvier.InputError, match="compile or trace it again"):
            package.launches()
