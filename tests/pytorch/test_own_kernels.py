"""Hand-written NKI kernels inside a model. The reference is the model written without them."""

import json
import sys
from importlib import import_module

import pytest
import torch
from torch import nn

import ranvier
from ranvier import sim, timing
from ranvier.errors import Notice
from ranvier.torch import trace
from tests.pytorch.support import assert_same
from tests.sim.test_vendor_kernels import checkout
from tests.support import own_kernels as own
from tests.training.gradients import compiled, gradients_of

on_either = pytest.mark.parametrize("flags", ["--lnc=1", "--lnc=2"])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(4, 7), nn.Parameter(torch.randn(3, 7)), nn.Linear(7, 2)

    def forward(self, x, product=own.combined):
        hidden = self.up(x)
        return self.down(product(product(hidden, hidden), self.gate))


def test_a_model_is_saved_with_its_kernel_and_profiled(tmp_path):
    model, x = Gated().eval(), torch.randn(3, 4)
    trace(model, torch.zeros(3, 4), compiler_workdir=tmp_path, verify=True)
    package = ranvier.load(tmp_path / "graph.rvr")
    assert_same(torch.from_numpy(package.run(x.numpy())[0]), model(x, torch.mul).detach())
    assert package.source.count("def combined_") == 1 and __file__ not in package.source
    assert "call_combined" in json.dumps(timing.profile(package).to_json())


@on_either
def test_constants_closures_and_several_results(flags):
    def function(x):
        scaled, shifted = own.adding(-3)(x.T, scaling=own.Scaling(6.0, own.Sign.MINUS))
        return scaled, own.adding(2)(shifted, scaling=own.Scaling(1.0))[1]

    x = torch.randn(5, 3)
    assert_same(trace(function, x, compiler_args=flags)(x), (x.T * -3, x.T - 1))


@pytest.mark.parametrize(("cores", "flags"), [(1, "--lnc=1"), (1, "--lnc=2"), (2, "--lnc=2")])
def test_a_write_to_a_buffer_is_state(cores, flags):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3, 4))

        def forward(self, x):
            before = self.total * 1
            return own.accumulate[cores](self.total, x) + before

    x = torch.randn(3, 4)
    traced = trace(Total(), x, compiler_args=flags)
    assert_same([traced(x), traced(x)], [2 + x, 2 + 3 * x])


def test_in_a_loop_and_with_integers():
    def function(x):
        def step(count, y):
            return count + 1, own.combined(y, x, op=own.language.add)

        return torch.while_loop(lambda count, _: count < 3, step, (torch.tensor(0), x.int()))[1]

    x = torch.arange(8).view(2, 4)
    assert_same(trace(function, x)(x), x.int() * 4)


def test_a_gradient_comes_from_an_autograd_function():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, y):
            context.save_for_backward(x, y)
            return own.combined(x, y)

        @staticmethod
        def backward(context, gradient):
            return tuple(own.combined(gradient, other) for other in context.saved_tensors[::-1])

    x, y = torch.randn(2, 3, 4)
    assert_same(compiled(gradients_of(Product.apply))(x, y), gradients_of(torch.mul)(x, y))
    with pytest.raises(ranvier.Error, match="no gradient of its own"):
        compiled(gradients_of(own.combined))(x, y)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (own.first_row, "returns a view"),
        (own.too_tall, r"own_kernels\.py:\d+"),
        (lambda x: own.accumulate[2](x, x + 1), "two cores"),
        (lambda x: own.combined(x.double(), x.double()), "float64"),
        (lambda x: own.combined(x, x, op=object()), "uses a object"),
    ],
)
def test_refusals(function, cause):
    with pytest.raises(ranvier.Error, match=cause):
        trace(lambda x: function(x), torch.randn(3, 4), compiler_args="--lnc=1")


def test_it_is_linted():
    with pytest.warns(Notice, match="breaks the rule .* in `try:`"):
        trace(lambda x: own.guarded(x), torch.randn(3, 4), compiler_args="--no_cache")


def test_a_fault_while_it_runs_is_not_called_a_compiler_bug():
    x = torch.randn(3, 4)
    with pytest.raises(ranvier.InputError, match="own kernel fails at `n"):
        trace(lambda x: own.forgetful(x) + 1, x)(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ranvier.sim.KernelWarning")
@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize(
    ("module", "name", "shapes", "options"),
    [
        ("cumsum.cumsum", "cumsum", [(3, 50, 100)], {}),
        ("embeddings.rope", "RoPE", [(64, 2, 4, 16), (32, 2, 16), (32, 2, 16)], {}),
        ("max.cascaded_max", "cascaded_max", [(1, 1, 3168)], {}),
        ("attention.attention_cte", "attention_cte", [(2, 256, 64), (2, 64, 256), (2, 256, 64)], {"scale": 0.1}),
    ],
)
def test_the_vendors_library_gives_in_a_model_what_it_gives_alone(monkeypatch, module, name, shapes, options, cores):
    monkeypatch.syspath_prepend(checkout("RANVIER_NKI_LIBRARY") / "src")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("RANVIER_STRICT", "0")
    tensors = tuple((torch.randn(shape) / 4).bfloat16() for shape in shapes)
    with sim.simulating():
        kernel = getattr(import_module(f"nkilib_src.nkilib.core.{module}"), name)[cores]
        expected = kernel(*tensors, **options)
        traced = trace(lambda *given: kernel(*given, **options), tensors)
    assert_same(traced(*tensors), expected, 0)
