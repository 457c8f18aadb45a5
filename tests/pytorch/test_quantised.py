"""Layers that dequantise their weights, in every arrangement of scales, against float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ranvier.torch
from ranvier import timing

FP8 = torch.float8_e4m3fn
TWO_CORES, TRN1 = "--target trn2 --lnc 2", "--target trn1"


class Layer(nn.Module):
    def __init__(self, kind, block, dtype, *, has_zeros=False, shape=(256, 384)):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.block, self.shape = kind, block, shape
        codes = {
            "fp8": (120 * torch.randn(shape)).clamp(-448, 448).to(FP8),
            "int8": torch.randint(-128, 128, shape, dtype=torch.int8),
            "int4": torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8),
        }
        grid = [-(-size // each) for size, each in zip(shape, block, strict=True)]
        self.register_buffer("codes", codes[kind])
        self.register_buffer("scales", ((torch.rand(grid) + 1) / 1000).to(dtype))
        self.register_buffer("zeros", torch.randint(-3, 4, grid, dtype=torch.int8) if has_zeros else None)

    def weight(self, dtype):
        def spread(part):
            rows = part.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
            return rows[: self.shape[0], : self.shape[1]].to(dtype)

        codes = self.codes
        if self.kind == "int4":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1).view(torch.int8) - 8
        codes = codes.to(dtype)
        return (codes if self.zeros is None else codes - spread(self.zeros)) * spread(self.scales)

    def forward(self, x):
        return functional.linear(x, self.weight(x.dtype))


def distance(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def hbm_bytes(traced):
    return timing.profile(traced.package).hbm_bytes


@pytest.mark.parametrize(("rows", "flags"), [(3, TWO_CORES), (70, TRN1)])
@pytest.mark.parametrize(
    ("kind", "block", "dtype", "has_zeros"),
    [
        ("fp8", (1, 384), torch.bfloat16, False),
        ("fp8", (256, 384), torch.float32, False),
        ("fp8", (128, 128), torch.bfloat16, False),
        ("fp8", (100, 100), torch.float16, False),
        ("int8", (1, 384), torch.bfloat16, True),
        ("int8", (1, 64), torch.float32, False),
        ("int4", (1, 128), torch.bfloat16, False),
        ("int4", (1, 128), torch.float32, True),
        ("int4", (1, 32), torch.float16, True),
    ],
)
def test_a_layer_is_as_accurate_as_its_type(kind, block, dtype, has_zeros, rows, flags):
    layer, x = Layer(kind, block, dtype, has_zeros=has_zeros), torch.randn(rows, 384).to(dtype)
    traced = ranvier.torch.trace(layer, x, compiler_args=flags)
    assert distance(traced(x), layer(x.double())) < max(1e-6, 0.6 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(40, 72), (130, 250), (7, 16)])
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_awkward_sizes(kind, shape):
    layer, x = Layer(kind, (1, shape[1] // 2), torch.bfloat16, shape=shape), torch.randn(2, shape[1]).bfloat16()
    assert distance(ranvier.torch.trace(layer, x, compiler_args=TWO_CORES)(x), layer(x.double())) < 5e-3


@pytest.mark.parametrize(("kind", "block", "bytes_each"), [("fp8", (128, 128), 1), ("int4", (1, 128), 0.5)])
def test_a_weight_is_read_once_and_narrow(kind, block, bytes_each):
    layer, x = Layer(kind, block, torch.bfloat16, shape=(1024, 1024)), torch.randn(1, 1024).bfloat16()
    assert hbm_bytes(ranvier.torch.trace(layer, x, compiler_args=TRN1)) < 1.15 * bytes_each * 1024**2


def test_only_a_feature_with_a_large_code_is_halved():
    """Then its codes below 2^-5 lose their last bit, and all others stay exact."""
    codes = torch.arange(127, dtype=torch.uint8)
    layer = Layer("fp8", (1, 127), torch.bfloat16, shape=(2, 127))
    layer.codes, layer.scales = torch.stack([codes, codes.clamp(max=119)]).view(FP8), torch.ones(2, 1).bfloat16()
    x = torch.eye(127).bfloat16()
    errors = (ranvier.torch.trace(layer, x)(x) - layer(x)).abs()
    assert not errors[:, 1].any() and not errors[16:, 0].any() and errors.max() == 2.0**-9


class Routed(Layer):
    def forward(self, x, chosen):
        return x @ self.weight(x.dtype).view(16, 128, -1).mT[chosen]


@pytest.mark.parametrize(("kind", "block"), [("fp8", (128, 128)), ("int8", (1, 256))])
def test_only_the_chosen_experts_are_read(kind, block):
    layer = Routed(kind, block, torch.bfloat16, shape=(16 * 128, 256))
    x, chosen = torch.randn(2, 1, 256).bfloat16(), torch.tensor([11, 2])
    traced = ranvier.torch.trace(layer, (x, chosen), compiler_args="--target trn2 --lnc 1")
    assert distance(traced(x, chosen), layer(x.double(), chosen)) < 5e-3
    assert hbm_bytes(traced) < 1.5 * 2 * 128 * 256


class BothNarrow(Layer):
    def forward(self, x):
        scales = x.abs().amax(1, keepdim=True).float() / 448
        return super().forward(((x / scales).to(FP8).float() * scales).to(x.dtype))


@pytest.mark.parametrize(("target", "in_pairs"), [("trn1", False), ("trn2", True), ("trn3", True)])
def test_two_narrow_operands_are_summed_in_pairs(target, in_pairs):
    layer, x = BothNarrow("fp8", (1, 700), torch.bfloat16, shape=(128, 700)), torch.randn(256, 700).bfloat16()
    traced = ranvier.torch.trace(layer, x, compiler_args=f"--target {target}")
    assert ("double_row" in traced.package.source) is in_pairs
    assert distance(traced(x), layer(x).double()) < 6e-3


def test_rounding_to_fp8_and_back_is_exact():
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), torch.tensor([464, 1e9])])
    x = torch.cat([x, -x])
    assert torch.equal(ranvier.torch.trace(lambda x: x.to(FP8).float(), x)(x), x.to(FP8).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_scaled_mm(dtype):
    def function(left, right, left_scale, right_scale):
        return torch._scaled_mm(left, right.T, left_scale, right_scale, out_dtype=dtype)

    torch.manual_seed(0)
    left, right = ((100 * torch.randn(rows, 32)).clamp(-448, 448).to(FP8) for rows in (16, 48))
    arguments = left, right, torch.tensor(0.01), torch.tensor(0.02)
    expected = left.double() @ right.double().T * 0.0002
    assert distance(ranvier.torch.trace(function, arguments)(*arguments), expected) < torch.finfo(dtype).eps
