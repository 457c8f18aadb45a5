"""Models whose weights or caches are stored in 8 bits, against eager PyTorch and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier.base.dtypes import DType
from ranvier.errors import Notice
from ranvier.frontends import hlo
from ranvier.frontends.hlo.oracle import Oracle
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model
from tests.support.run import compile_graph

FP8 = torch.float8_e4m3fn
CODES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)


def converted(x, dtype, **options):
    parameter = build.parameter(0, x.shape, DType(x.dtype.name))
    (result,) = compile_graph(Model(Graph((parameter,), (build.convert(parameter, dtype),))), **options).run(x)
    return result


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_every_code_has_its_value_and_every_number_its_nearest_code(target):
    values = CODES.astype(np.float32)
    np.testing.assert_array_equal(converted(CODES, DType.F32, target=target), values)
    ties = (values[:126] + values[1:127]) / 2
    edges = np.float32([464, 464.1, 480, 1e30, np.inf, 1e-40])
    x = np.concatenate([values[:128], ties, np.nextafter(ties, 0), np.nextafter(ties, 500), edges])
    x = np.concatenate([x, -x])
    result = converted(x, DType.F8E4M3FN, target=target)
    np.testing.assert_array_equal(result.view(np.uint8), x.astype(CODES.dtype).view(np.uint8))


class Scaled(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.register_buffer("weight", (200 * torch.randn(rows, columns)).clamp(-448, 448).to(FP8))
        self.register_buffer("scale", torch.rand(rows, 1) / 448)

    def forward(self, x):
        return x @ (self.weight.to(x.dtype) * self.scale).T


def test_a_large_weight_keeps_its_range_and_its_one_byte():
    torch.manual_seed(0)
    model, x = Scaled(512, 256), torch.randn(3, 256)
    traced = ranvier.torch.trace(model, x)
    torch.testing.assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)
    assert traced.package.describe()["weight_bytes"] < 1.1 * model.weight.numel()


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(6, 16).to(FP8))

    def forward(self, key, place):
        self.keys[place] = key.to(FP8)
        return self.keys.float() @ key[0]


def test_a_cache_saturates_as_pytorch_does():
    torch.manual_seed(0)
    eager, traced = Cache(), ranvier.torch.trace(Cache(), (torch.zeros(1, 16), torch.tensor([0])))
    for place in torch.tensor([[4], [0], [4]]):
        key = 300 * torch.randn(1, 16)
        torch.testing.assert_close(traced(key, place), eager(key, place), rtol=1e-5, atol=1)


def test_quantize_and_dequantize_ops():
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def function(x, scales, zeros):
        by_tensor = ops.quantize_per_tensor(x, 1 / 64, 3, *limits)
        by_channel = ops.quantize_per_channel(x, scales, zeros, 1, *limits)
        by_given = ops.quantize_per_tensor.tensor(x, scales[:1], zeros[:1], *limits)
        return (
            by_tensor,
            ops.dequantize_per_tensor(by_tensor, 1 / 64, 3, *limits),
            ops.dequantize_per_channel(by_channel, scales, zeros, 1, *limits),
            ops.dequantize_per_tensor.tensor(by_given, scales[:1], zeros[:1], *limits),
        )

    torch.manual_seed(0)
    arguments = 2 * torch.randn(5, 4), 2.0 ** -torch.arange(3, 7), torch.tensor([1, -7, 0, 20])
    torch.testing.assert_close(ranvier.torch.trace(function, arguments)(*arguments), function(*arguments))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize")
@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_dynamically_quantised_layer_has_its_weights(config):
    torch.manual_seed(0)
    configs = {nn.Linear: getattr(torch.ao.quantization, config)}
    model, x = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(32, 8)), configs), torch.randn(4, 32)
    with pytest.warns(Notice, match="inputs are not rounded"):
        traced = ranvier.torch.trace(model.eval(), x)
    torch.testing.assert_close(traced(x), nn.functional.linear(x, model[0].weight().dequantize(), model[0].bias()))


LOOP = """HloModule loop
below { state = (s32[], f8e4m3fn[4]) parameter(0)
  count = s32[] get-tuple-element(state), index=0
  three = s32[] constant(3)
  ROOT go = pred[] compare(count, three), direction=LT }
step { state = (s32[], f8e4m3fn[4]) parameter(0)
  count = s32[] get-tuple-element(state), index=0
  one = s32[] constant(1)
  next = s32[] add(count, one)
  x = f8e4m3fn[4] get-tuple-element(state), index=1
  factors = f8e4m3fn[4] constant({1.5, -1.125, 0.25, 1})
  y = f8e4m3fn[4] multiply(x, factors)
  ROOT out = (s32[], f8e4m3fn[4]) tuple(next, y) }
ENTRY main { x = f8e4m3fn[4] parameter(0)
  zero = s32[] constant(0)
  start = (s32[], f8e4m3fn[4]) tuple(zero, x)
  end = (s32[], f8e4m3fn[4]) while(start), condition=below, body=step
  y = f8e4m3fn[4] get-tuple-element(end), index=1
  product = f32[] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  ROOT out = (f8e4m3fn[4], f32[]) tuple(y, product) }"""


def test_hlo_carries_the_type_through_a_loop_and_computes_with_it():
    x = np.float32([112, 288, 0.75, -448]).astype(CODES.dtype)
    for actual, expected in zip(compile_graph(hlo.read(LOOP)).run(x), Oracle(LOOP)(x), strict=True):
        np.testing.assert_allclose(actual.astype(np.float32), expected.astype(np.float32), rtol=1e-6)
