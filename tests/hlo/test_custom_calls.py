"""XLA's CPU back end cannot run Neuron's custom calls, so they are compared with the PyTorch ops behind them."""

import numpy as np
import pytest

from ranvier.errors import InputError
from ranvier.frontends.hlo.oracle import Oracle
from tests.support.run import assert_close
from tests.support.xla import interpreted, module, numbers, type_of

torch = pytest.importorskip("torch")
F = torch.nn.functional

X, G = numbers([2, 6, 4, 3]), numbers([2, 6, 4, 3], seed=1)


def call(target, arrays, expected, config=""):
    result = f"({', '.join(map(type_of, expected))})" if len(expected) > 1 else type_of(expected[0])
    operands = ", ".join(f"p{index}" for index in range(len(arrays)))
    body = f'r = {result} custom-call({operands}), custom_call_target="{target}", backend_config="{config}"'
    return module(arrays, body)


def assert_gives(target, arrays, expected, config=""):
    expected = [tensor.detach().numpy() for tensor in (expected if isinstance(expected, tuple) else [expected])]
    for actual, wanted in zip(interpreted(call(target, arrays, expected, config), *arrays), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


def gradient(function, x, seed=None):
    x = torch.tensor(x, requires_grad=True)
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y) if seed is None else torch.tensor(seed))[0]


@pytest.mark.parametrize(
    ("target", "function", "config"),
    [
        ("AwsNeuronErf", torch.erf, ""),
        ("AwsNeuronGelu", F.gelu, ""),
        ("AwsNeuronGeluApprxTanh", lambda x: F.gelu(x, approximate="tanh"), ""),
        ("AwsNeuronGeluBackward", lambda x: gradient(F.gelu, x.numpy()), ""),
        ("AwsNeuronSilu", F.silu, ""),
        ("AwsNeuronSiluBackward", lambda x: gradient(F.silu, x.numpy()), ""),
        ("AwsNeuronSoftmax", lambda x: x.softmax(1), "1"),
        ("AwsNeuronArgMax", lambda x: x.argmax(2), "2"),
        ("AwsNeuronArgMin", lambda x: x.argmin(-1), "-1"),
        ("AwsNeuronTopK", lambda x: tuple(x.topk(2)), "2"),
        ("AwsNeuronModuleMarkerStart-Forward", lambda x: x, ""),
    ],
)
def test_calls_of_one_operand(target, function, config):
    assert_gives(target, [X], function(torch.tensor(X)), config)


def test_softmax_backward():
    output = torch.tensor(X).softmax(1).numpy()
    assert_gives("AwsNeuronSoftmaxBackward", [G, output], gradient(lambda x: x.softmax(1), X, G), "1")


def test_rms_norm():
    weight = numbers([3])
    expected = F.rms_norm(torch.tensor(X), [3], torch.tensor(weight), 0.125)
    assert_gives("AwsNeuronRmsNorm", [X, weight, np.array(0.125, np.float32)], expected, "3")


@pytest.mark.parametrize("size", [(12, 12), (9, 3), (1, 4)])
@pytest.mark.parametrize(
    ("target", "flags", "options"),
    [
        ("ResizeNearest", "00", {"mode": "nearest"}),
        ("ResizeNearest", "01", {"mode": "nearest-exact"}),
        ("ResizeBilinear", "01", {"mode": "bilinear", "align_corners": False}),
        ("ResizeBilinear", "10", {"mode": "bilinear", "align_corners": True}),
    ],
)
def test_resize_and_its_gradient(target, flags, options, size):
    def resize(x):
        return F.interpolate(x.permute(0, 3, 1, 2), size, **options).permute(0, 2, 3, 1)

    seed, config = numbers([2, *size, 3], seed=2), f'\\"{flags}\\"'
    assert_gives(target, [X], resize(torch.tensor(X)), config)
    assert_gives(f"{target}Grad", [seed], gradient(resize, X, seed), config)


def test_the_oracle_says_that_it_cannot_run_them():
    with pytest.raises(InputError, match="no-reference"):
        Oracle(call("AwsNeuronGelu", [X], [X]))(X)
