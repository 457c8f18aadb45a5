"""Products of MX data, which trn3 has an instruction for, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

import ranvier.torch
from ranvier.errors import UnsupportedError

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def dequantised(codes, exponents, base):
    scales = (base ** (exponents.int() - 127).float()).bfloat16()
    return (codes.bfloat16().unflatten(1, (-1, 32)) * scales[..., None]).flatten(1)


def operand(rows, depth, dtype):
    codes = (torch.randn(rows, depth) * 200).clamp(-448, 448).to(dtype)
    return codes, torch.randint(112, 124, (rows, depth // 32), dtype=torch.uint8)


class Layer(nn.Module):
    def __init__(self, depth, features, dtype, base=2.0):
        super().__init__()
        self.codes, self.exponents = map(nn.Buffer, operand(features, depth, dtype))
        self.base = base

    def forward(self, codes, exponents):
        return dequantised(codes, exponents, self.base) @ dequantised(self.codes, self.exponents, self.base).T


def source_after_checking(layer, inputs, flags):
    traced = ranvier.torch.trace(layer, tuple(map(torch.zeros_like, inputs)), compiler_args=flags)
    expected = layer(*inputs).float()
    assert (traced(*inputs).float() - expected).abs().max() <= 0.01 * expected.abs().max()
    return traced.packages[0].source


@pytest.mark.parametrize("flags", ["--lnc 1", "--lnc 2", "--lnc 1 --max-instructions 1000"])
@pytest.mark.parametrize(
    ("rows", "depth", "features", "types"),
    [(128, 256, 2, (E4M3, E4M3)), (130, 640, 515, (E5M2, E4M3)), (386, 1152, 1100, (E4M3, E5M2))],
)
def test_trn3_multiplies_mx_data_as_it_is(rows, depth, features, types, flags):
    layer, inputs = Layer(depth, features, types[1]), operand(rows, depth, types[0])
    assert "nc_matmul_mx" in source_after_checking(layer, inputs, f"--target trn3 {flags}")


@pytest.mark.parametrize(("target", "rows", "base"), [("trn2", 128, 2.0), ("trn3", 129, 2.0), ("trn3", 128, 1.5)])
def test_other_products_take_the_plain_instruction(target, rows, base):
    layer, inputs = Layer(256, 64, E4M3, base), operand(rows, 256, E4M3)
    assert "nc_matmul_mx" not in source_after_checking(layer, inputs, f"--target {target}")


def test_every_scale_has_its_value():
    scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    traced = ranvier.torch.trace(lambda x: (x.float(), x[3:9]), scales)
    values, part = traced(scales)
    torch.testing.assert_close(values, scales.float(), rtol=0, atol=0, equal_nan=True)
    assert part.dtype is scales.dtype and part.view(torch.uint8).tolist() == list(range(3, 9))
    with pytest.raises(UnsupportedError, match="rounded to float8_e8m0fnu"):
        ranvier.torch.trace(lambda x: x.to(scales.dtype), torch.ones(4))


def test_a_layer_that_torchao_quantised():
    layer, x = nn.Linear(256, 384).bfloat16(), torch.randn(128, 256).bfloat16()
    quantize_(layer, MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED))
    assert "nc_matmul_mx" in source_after_checking(layer, (x,), "--target trn3")
