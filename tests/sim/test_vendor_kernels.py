"""AWS's own kernels, unmodified, against AWS's own references.

RANVIER_NEURON_SDK names a checkout of aws-neuron/aws-neuron-sdk, and RANVIER_NKI_LIBRARY one of aws-neuron/nki-library
at tag 2.29.
"""

import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import ml_dtypes
import pytest

from ranvier import sim

torch = pytest.importorskip("torch")
STRICT = False
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "error::ranvier.sim.KernelWarning",
        "ignore::DeprecationWarning",
        "ignore:.*nki-undocumented:ranvier.sim.KernelWarning",
    ),
]


def checkout(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    torch.manual_seed(0)


@pytest.fixture(params=["trn1", "trn2"])
def example(request, monkeypatch):
    folder = checkout("RANVIER_NEURON_SDK") / "nki/examples"
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", request.param)
    # The references import it only to find a device.
    monkeypatch.setitem(sys.modules, "torch_xla", MagicMock())
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return lambda path, name=None: SimpleNamespace(**runpy.run_path(str(folder / path), run_name=name))


@pytest.fixture
def library(monkeypatch):
    monkeypatch.syspath_prepend(checkout("RANVIER_NKI_LIBRARY") / "src")
    return lambda module: import_module(f"nkilib_src.nkilib.{module}")


def assert_near(actual, expected, tolerance):
    """Within `tolerance` of the largest value, as the library's own tests measure it."""
    expected = torch.as_tensor(expected).float()
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize(
    "path",
    [
        "simulate/nki_simulate_example.py",
        "average_pool2d/average_pool2d_nki_kernels.py",
        "transpose2d/transpose2d_nki_kernels.py",
    ],
)
def test_example_passes_its_own_assertions(example, path):
    launches = []
    with sim.simulating(on_launch=launches.append):
        example(path, "__main__")
    assert len(launches) == 1


@pytest.mark.parametrize("name", ["basic", "tiled", "hoist_load", "block_free_dimension", "fully_optimized"])
def test_matrix_multiplication(example, name):
    kernel = getattr(example("matrix_multiplication/matrix_multiplication_nki_kernels.py"), f"nki_matmul_{name}_")
    m, k, n = (64, 128, 512) if name == "basic" else (4096, 1024, 2048)
    left, right = torch.rand(m, k, dtype=torch.bfloat16), torch.rand(k, n, dtype=torch.bfloat16)
    expected = (left.float() @ right.float()).bfloat16()  # Most processors are very slow at bfloat16.
    torch.testing.assert_close(kernel(left.T, right), expected, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("name", ["mamba_v1", "mamba_v2", "mamba_v3"])
def test_fused_mamba(example, name):
    kernel = getattr(example("fused_mamba/mamba_nki_kernels.py"), name)
    length = 1024 if name == "mamba_v3" else 512
    delta, u, a = torch.rand(1, 256, length), torch.randn(1, 256, length), -torch.rand(256, 16)
    b, c = torch.randn(2, 1, 16, length)
    assert_near(kernel(delta, u, a, b, c), example("fused_mamba/mamba_torch.py").mamba_layer(delta, a, b, u, c), 1e-5)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("shape", [(3, 50, 100), (130, 5000)])
def test_cumsum(library, shape, lnc):
    x = torch.randn(shape)
    expected = library("core.cumsum.cumsum_torch").cumsum_torch_ref(x)["output_0"]
    assert_near(library("core.cumsum.cumsum").cumsum[lnc](x), expected, 1e-5)


@pytest.mark.parametrize(
    ("lnc", "options"),
    [
        (1, {}),
        (2, {"lnc_shard": True}),
        (1, {"contiguous_layout": False}),
        (1, {"contiguous_layout": False, "relayout_in_sbuf": True}),
    ],
)
@pytest.mark.parametrize("width", [64, 128])
def test_rope(library, width, lnc, options):
    x, cos, sin = torch.randn(width, 2, 4, 16), torch.randn(width // 2, 2, 16), torch.randn(width // 2, 2, 16)
    expected = library("core.embeddings.rope_torch").rope_torch_ref(x, cos, sin, **options)["x_out"]
    assert_near(library("core.embeddings.rope").RoPE[lnc](x, cos, sin, **options), expected, 1e-6)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1, 3168), (4, 5, 16000), (1, 7, 4058)])
def test_cascaded_max(library, shape, lnc):
    x = torch.randn(shape)
    expected = library("core.max.cascaded_max_torch").cascaded_max_torch_ref(x)
    values, indices = library("core.max.cascaded_max").cascaded_max[lnc](x)
    assert torch.equal(values, expected["max_values"])
    assert torch.equal(indices.long(), expected["max_indices"].long())


@pytest.mark.parametrize("lnc", [1, 2])
def test_cross_entropy(library, lnc):
    kernels, references = library("experimental.loss.cross_entropy"), library("experimental.loss.cross_entropy_torch")
    logits, targets = torch.randn(70, 3000), torch.randint(3000, (70,), dtype=torch.int32)
    options = {"chunk_size": 1024, "dtype": "float32"}
    loss, lse = kernels.cross_entropy_forward[lnc](logits, targets, **options)
    expected_loss, expected_lse = references.cross_entropy_forward_torch_ref(logits, targets.long())
    assert_near(loss, expected_loss, 1e-5)
    assert_near(lse, expected_lse, 1e-5)
    expected = references.cross_entropy_backward_torch_ref(logits, targets.long())
    assert_near(kernels.cross_entropy_backward[lnc](logits, targets, lse, **options), expected, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("lnc", "channels", "options"),
    [
        (1, 16, {"padding": (2, 2)}),
        (1, 200, {"stride": 2, "dilation": 2, "padding": (3, 1)}),
        (2, 48, {"lnc_shard": True}),
    ],
)
def test_conv1d(library, lnc, channels, options, dtype):
    tensors = [torch.randn(shape).to(getattr(torch, dtype)) for shape in ((2, channels, 700), (5, channels, 160), 160)]
    reference = library("experimental.conv.conv1d_torch").conv1d_torch_ref
    expected = reference(*(each.float() for each in tensors), **options)["out"]
    actual = library("experimental.conv.conv1d").conv1d[lnc](*tensors, **options)
    assert_near(actual, expected, 1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize(("lnc", "tokens", "shard_on_h"), [(1, 4, False), (2, 2, False), (2, 32, False), (2, 4, True)])
@pytest.mark.parametrize("norm", ["rmsnorm", "layernorm"])
def test_norm_tkg(library, norm, lnc, tokens, shard_on_h):
    import nki

    x, gamma = torch.randn(1, tokens, 2048).half(), torch.randn(1, 2048).half()
    output = torch.zeros(128, tokens, 16).half()
    reference = getattr(library(f"core.subkernels.{norm}_torch"), f"{norm}_tkg_torch_ref{'_lnc1' * (lnc == 1)}")
    expected = reference(x.float(), gamma.float(), output.float(), shard_on_h=shard_on_h)["out"]
    kernel = nki.jit(getattr(library(f"core.subkernels.{norm}_tkg"), f"{norm}_tkg"))
    assert_near(kernel[lnc](x, gamma, output, shard_on_h=shard_on_h), expected, 2e-3)


@pytest.mark.parametrize(
    ("lnc", "heads", "length", "width", "options"),
    [
        (1, 1, 1024, 128, {"scale": 0.1, "causal_mask": False}),
        (2, 2, 1024, 64, {"scale": 0.1}),
        (2, 3, 700, 128, {"scale": 0.1}),
        (1, 1, 1536, 128, {"sliding_window": 256}),
    ],
)
def test_attention_cte(library, lnc, heads, length, width, options):
    q, v = torch.randn(2, heads, length, width).bfloat16()
    k = (torch.randn(heads, width, length) / 2).bfloat16()
    reference = library("core.attention.attention_cte_torch").attention_cte_torch_ref
    actual = library("core.attention.attention_cte").attention_cte[lnc](q, k, v, **options)
    assert_near(actual, reference(q.float(), k.float(), v.float(), **options), 2e-2)


@pytest.fixture
def mlp_reference(library, monkeypatch):
    """It lives among the library's tests, beside helpers for types that need the vendor's closed packages."""
    folder = checkout("RANVIER_NKI_LIBRARY") / "test/integration/nkilib"
    for name in ("neuron_dtypes", "test.utils.mx_utils", "test.integration.nkilib.utils.tensor_generators"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    common = SimpleNamespace(**runpy.run_path(str(folder / "utils/test_kernel_common.py")))
    monkeypatch.setitem(sys.modules, "test.integration.nkilib.utils.test_kernel_common", common)
    return runpy.run_path(str(folder / "core/mlp/test_mlp_common.py"))["norm_mlp_ref"]


@pytest.mark.parametrize("norm", ["NO_NORM", "RMS_NORM"])
@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("tokens", [4, 512])
def test_mlp(library, mlp_reference, tokens, lnc, norm):
    norm = library("core.utils.common_types").NormType[norm]
    x, gamma = torch.randn(1, tokens, 1024).bfloat16(), (torch.rand(1, 1024) + 0.5).bfloat16()
    weights = [(torch.randn(shape) / 32).bfloat16() for shape in ((1024, 448), (1024, 448), (448, 1024))]
    biases = [torch.randn(1, width).bfloat16() for width in (448, 448, 1024)]
    hidden, *others = (each.float().numpy() for each in (x, gamma, *weights))
    offsets = {name: each.float().numpy() for name, each in zip(("gate_b", "up_b", "down_b"), biases, strict=True)}
    expected, _ = mlp_reference([hidden], *others, "float32", norm, **offsets)
    scales = gamma if norm.name == "RMS_NORM" else None
    (actual,) = library("core.mlp.mlp").mlp[lnc](x, *weights, scales, *biases, normalization_type=norm)
    assert_near(actual, expected, 2e-2)


@pytest.mark.parametrize("element", ["float8_e5m2", "float8_e4m3fn", "float4_e2m1fn"])
def test_the_mx_tutorial_on_trn3(element, monkeypatch):
    (source,) = (checkout("RANVIER_NEURON_SDK") / "nki/deep-dives/src").glob("*/mx_kernels.py")
    monkeypatch.syspath_prepend(source.parent)
    kernels, host = import_module("mx_kernels"), import_module("mx_cpu_utils")
    dtype, packed = getattr(ml_dtypes, element), f"{element}_x4"
    (_, _, *left), (_, _, *right) = (host.generate_stabilized_mx_data(dtype, (128, 4 * n)) for n in (128, 512))
    expected = host.nc_matmul_mx_golden(left[0], right[0], left[1], right[1], dtype, dtype)
    with sim.configured("trn3"):
        actual = kernels.kernel_offline_quantized_mx_matmul(*left, *right, packed)
        assert_near(torch.from_numpy(actual.astype("float32")), expected, 1e-2)

        plain = host.generate_stabilized_mx_data(ml_dtypes.float8_e5m2, (128, 4 * 512))[0]
        right = host.quantize_mx_golden(plain, ml_dtypes.float8_e5m2)
        expected = host.nc_matmul_mx_golden(left[0], right[0], left[1], right[1], dtype, ml_dtypes.float8_e5m2)
        moving = plain.astype(ml_dtypes.bfloat16)
        actual = kernels.kernel_on_device_quantize_matmul_mx(*left, moving, packed, "float8_e5m2_x4")
        assert_near(torch.from_numpy(actual.astype("float32")), expected, 1e-2)
