"""A traced module does what a module does, or raises."""

import copy
import dataclasses
import io
import os
import pickle
import resource

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ranvier
import ranvier.torch
from ranvier import InputError, timing
from ranvier.torch import Example, PartitionerConfig
from tests.compatibility.models import Cached, Total, by_length, filled, lookup, ramp
from tests.pytorch.support import assert_same
from tests.support import command

X = ramp(2, 5)


def jit_loaded(module):
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))


def loaded(module):
    return ranvier.torch.load(io.BytesIO(module.save_to_buffer()))


def pickled(module):
    return pickle.loads(pickle.dumps(module))


def nested(module):
    return torch.jit.script(nn.Sequential(module))


@pytest.fixture(scope="module")
def _total():
    return ranvier.torch.trace(filled(Total()), X)


@pytest.fixture
def total(_total):
    return copy.deepcopy(_total)


@pytest.fixture
def eager():
    return filled(Total()).requires_grad_(False)


@pytest.mark.parametrize("wrap", [lambda x: x, jit_loaded, nested])
@pytest.mark.parametrize("duplicate", [jit_loaded, copy.deepcopy])
def test_a_copy_starts_from_the_present_state_and_goes_its_own_way(total, eager, wrap, duplicate):
    module = wrap(total)
    module(X), eager(X)
    twin, expected = duplicate(module), eager(X)
    assert_same([twin(X), module(X)], [expected, expected])


@pytest.mark.parametrize("duplicate", [loaded, pickled])
def test_loading_and_pickling_give_a_traced_module(total, eager, duplicate):
    total(X), eager(X)
    twin = duplicate(total)
    assert isinstance(twin, ranvier.torch.TracedModule)
    assert_same(twin(X), eager(X))


def assign(module):
    module.total = torch.ones(3)


def assign_data(module):
    module.total.data = torch.ones(3)


def set_item(module):
    module.total[1:] = 7


CHANGES = [
    assign,
    assign_data,
    set_item,
    lambda module: module.total.zero_(),
    lambda module: module.total.data.view(3, 1)[0].mul_(3),
    lambda module: torch.add(module.total, 1, out=module.total),
    lambda module: torch._foreach_mul_(list(module.buffers()), 2),
    lambda module: module.state_dict()["total"].copy_(module.total.flip(0)),
    lambda module: module.load_state_dict({"total": torch.ones(3)}, strict=False),
    torch.inference_mode()(lambda module: module.total.reshape(1, 3).fill_(2)),
]


@pytest.mark.parametrize("wrap", [lambda x: x, jit_loaded])
@pytest.mark.parametrize("change", CHANGES)
def test_state_is_read_and_written_as_a_buffer(total, eager, wrap, change):
    module = wrap(total)
    for each in module, eager:
        each(X)
        change(each)
    assert_same([module(X), module(X), module.total.clone()], [eager(X), eager(X), eager.total])


def test_a_write_that_could_not_reach_the_device_raises(total):
    with pytest.raises(ValueError, match="read-only"):
        total.total.numpy()[0] = 1
    for change in total.half, lambda: next(total.parameters()).data.zero_(), lambda: total.total.resize_(5):
        with pytest.raises(InputError, match="on-device"):
            change()


@pytest.mark.parametrize("wrap", [nn.Sequential, jit_loaded])
def test_a_checkpoint_restores_the_weights_and_the_state(total, eager, wrap):
    first, second, file = wrap(total), copy.deepcopy(total), io.BytesIO()
    ranvier.torch.replace_weights(second, filled(Total(), phase=1))
    first(X), eager(X)
    torch.save(first.state_dict(), file)
    checkpoint, second = torch.load(io.BytesIO(file.getvalue())), wrap(second)
    second.load_state_dict(checkpoint)
    assert_same(second(X), eager(X))
    with pytest.raises(RuntimeError, match="has been changed"):
        second.load_state_dict({name: tensor * 2 for name, tensor in checkpoint.items()})


def test_the_models_own_state_dict_loads(total):
    total.load_state_dict(copy.deepcopy(total.state_dict()), assign=True)
    other = filled(Total(), phase=1)
    other(X)
    nn.Sequential(total).load_state_dict(nn.Sequential(other).state_dict())
    assert_same(total(X), other(X).detach())
    with pytest.raises(InputError, match=r"layer\.bias is missing"):
        total.load_state_dict({"layer.weight": other.layer.weight}, strict=False)


def test_aliased_state_comes_first_among_the_parameters():
    model = Cached()
    module = jit_loaded(ranvier.torch.trace(model, torch.ones(4), input_output_aliases={model.cache: 1}))
    next(module.parameters()).copy_(torch.full((4,), 10.0))
    assert module(torch.ones(4))[0] == 44


@pytest.fixture(scope="module")
def adding():
    x, state = torch.ones(2), torch.zeros(2)
    return ranvier.torch.trace(lambda x, s: (s + x, s + x), (x, state), input_output_aliases={state: 1})


def test_conversations_do_not_meet(adding):
    x, empty = torch.ones(2), torch.zeros(2)
    _, first = adding(x, empty)
    _, first = adding(x, first)
    y, second = adding(100 * x, empty)
    assert (y[0], adding(x, first)[0][0], adding(x, second)[0][0]) == (100, 3, 101)


def test_an_earlier_state_output_is_its_own_value_or_an_error(adding):
    x = torch.ones(2)
    _, earlier = adding(x, torch.zeros(2))
    _, later = adding(x)
    later[0] = 10
    assert adding(x)[0].tolist() == [11, 3]
    try:
        assert earlier.tolist() == [1, 1]
    except InputError as error:
        assert "wrote over it" in error.message


def test_a_gradient_raises_and_is_not_cut_short(total):
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no-gradient"):
        (total(x).relu_().sum() + x.sum()).backward()
    with pytest.raises(RuntimeError, match="no-gradient"):
        torch.func.jvp(total, (X,), (X,))
    with torch.no_grad():
        assert not total(x).requires_grad


def test_a_written_argument_may_not_overlap_another():
    traced = ranvier.torch.trace(lambda a, b: a.add_(1) + b, (torch.ones(2), torch.ones(2)))
    x = torch.ones(4)
    assert traced(x[::2], x[1::2]).tolist() == [3, 3]
    with pytest.raises(InputError, match="shares its memory with b"):
        traced(x[:2], x[1:3])


def test_an_object_among_the_arguments_is_frozen_by_its_values():
    settings = dataclasses.make_dataclass("Settings", ["scale"])
    given = settings(2)
    traced = loaded(ranvier.torch.trace(lambda x, settings: x * settings.scale, (X, given)))
    assert_same(traced(X, settings(2)), 2 * X)
    given.scale = 3
    with pytest.raises(InputError, match="only the values of tensors may change"):
        traced(X, given)


def test_a_frozen_sequence_may_not_lose_items():
    with pytest.raises(InputError, match=r"axes\[1\] is missing"):
        ranvier.torch.trace(lambda x, axes: x.sum(axes), (X, (0, 1)))(X, (0,))


def test_arguments_that_trace_would_drop_are_errors():
    with pytest.raises(TypeError, match="Did you mean input_output_aliases"):
        ranvier.torch.trace(torch.relu, X, input_output_alias={})
    for extra in X, "floor":
        with pytest.raises(TypeError, match="in one tuple"):
            ranvier.torch.trace(lambda x, more=None: x, X, extra)


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(5, 3)
        self.register_buffer("scale", torch.full((3,), scale), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.scale


def test_new_weights_are_refused_if_a_compiled_in_buffer_differs():
    with pytest.raises(InputError, match="scale has other values"):
        ranvier.torch.replace_weights(ranvier.torch.trace(Scaled(2.0), X), Scaled(3.0))


def test_a_model_on_the_meta_device_profiles_and_runs_once_it_has_weights(eager, tmp_path):
    with torch.device("meta"):
        traced = loaded(ranvier.torch.trace(Total(), torch.ones(2, 5)))
    assert timing.profile(traced.package).latency_ns > 0
    with pytest.raises(InputError, match="without values"):
        traced(X)
    save_file(eager.layer.state_dict(prefix="layer."), tmp_path / "model.safetensors")
    ranvier.torch.replace_weights(traced, tmp_path)
    with pytest.raises(InputError, match=r"total.*has no value"):
        traced(X)
    traced.total.zero_()
    assert_same(traced(X), eager(X))


class Reading(Total):
    def peek(self, x):
        return self.layer(x) + self.total


@pytest.mark.parametrize("wrap", [lambda x: x, loaded, jit_loaded, copy.deepcopy])
def test_methods_share_their_weights_and_state(wrap):
    model = filled(Reading()).requires_grad_(False)
    traced = wrap(ranvier.torch.trace_module(model, {"peek": X, "step": Example("forward", x=X)}))
    assert_same([traced.step(X), traced.peek(X), traced(X)], [model(X), model.peek(X), model.peek(X)])


def test_a_saved_module_holds_no_path_and_the_commands_read_it(tmp_path):
    config = ranvier.torch.BucketModelConfig(lambda: torch.jit.script(by_length))
    buckets = ranvier.torch.bucket_model_trace(lambda: (filled(Total()), {}), [X, ramp(3, 5)], config)
    torch.jit.save(buckets, path := tmp_path / "model.pt", _extra_files={"note": "mine"})
    assert b"compatibility" not in path.read_bytes() and b"site-packages" not in path.read_bytes()
    torch.jit.load(path, _extra_files=(extra := {"note": ""}))
    assert extra == {"note": b"mine"}
    assert "bucket_1, one of 2" in command.ranvier("inspect", path)[1]
    assert "Modelled latency" in command.ranvier("profile", path)[1]


def test_damage_anywhere_in_a_saved_module_is_refused_or_harmless():
    ids, config = torch.tensor([1, 8]), PartitionerConfig(ops_to_partition={"aten::embedding"})
    with pytest.warns(ranvier.Notice):
        traced = ranvier.torch.trace(model := lookup(), ids, partitioner_config=config)
    data = traced.save_to_buffer()
    host_weight = data.index(model[0].weight.detach().numpy().tobytes())
    for offset in host_weight, *range(0, len(data), len(data) // 20), *range(len(data) - 2500, len(data), 100):
        damaged = io.BytesIO(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        try:
            module = ranvier.torch.load(damaged)
        except InputError:
            continue
        assert offset != host_weight and module(ids).equal(traced(ids))


def test_a_full_disk_leaves_the_old_file_and_nothing_else(total, tmp_path):
    (tmp_path / "model.pt").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(InputError, match="unwritable-file"):
            torch.jit.save(total, tmp_path / "model.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), (tmp_path / "model.pt").read_bytes()) == (["model.pt"], b"old")
