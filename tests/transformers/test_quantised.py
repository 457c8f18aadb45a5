"""Checkpoints as their libraries write them, against what those libraries compute from them."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torchao import quantization as ao
from transformers import AutoModel, AutoModelForCausalLM, FineGrainedFP8Config, TorchAoConfig
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import ranvier.transformers
from ranvier.errors import Error
from tests.transformers.support import prompts, tiny

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.08}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_key_value_heads": 2}
INPUTS = prompts(6)


def load(source, **options):
    return ranvier.transformers.load(source, max_length=8, compiler_args="--target trn2 --lnc 1", **options)


def assert_alike(compiled, expected, tolerance):
    """A prompt, and then one more token."""
    tokens = INPUTS["input_ids"]
    with torch.no_grad():
        wanted = expected(tokens).logits[:, -2:].float()
    found = compiled(tokens, logits_to_keep=2).logits.float()
    assert (found - wanted).norm() <= tolerance * wanted.norm()


def bytes_per_weight(compiled, model):
    """Of the layers, over all entry points."""
    sizes = {name: x.numel() for name, x in model.named_parameters() if x.ndim > 1}
    in_layers = sum(size for name, size in sizes.items() if ".layers." in name or ".h." in name)
    stored = compiled.packages["decode_8"].describe()["stored_weight_bytes"]
    return (stored - (sum(sizes.values()) - in_layers) * compiled.dtype.itemsize) / in_layers


def save_in_fp8(model, folder):
    model.save_pretrained(folder)
    settings = FineGrainedFP8Config(weight_block_size=(64, 64), modules_to_not_convert=["lm_head", "mlp.gate."])
    tensors = load_file(folder / "model.safetensors")
    projections = {name: x for name, x in tensors.items() if name.endswith("proj.weight")}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(projections)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 64]}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("llama", torch.bfloat16, 0.03), ("qwen3_moe", torch.float32, 1e-4)]
)
def test_an_fp8_checkpoint(kind, dtype, tolerance, tmp_path):
    model = tiny(kind, **SIZES, **(EXPERTS if "moe" in kind else {})).to(dtype)
    save_in_fp8(model, tmp_path / "given")
    compiled, widened = load(tmp_path / "given"), AutoModelForCausalLM.from_pretrained(tmp_path / "given")
    assert_alike(compiled, widened, tolerance)
    assert bytes_per_weight(compiled, model) < 1.4
    compiled.save_pretrained(tmp_path / "saved")
    assert_alike(ranvier.transformers.load(tmp_path / "saved"), widened, tolerance)


def save_compressed(model, scheme, folder):
    model = copy.deepcopy(model)
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            rows, columns = layer.weight_scale.shape
            blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights)
            layer.weight_scale.data.copy_(scale)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    ("scheme", "most_bytes", "tolerance"),
    [("W4A16", 0.75, 1e-4), ("W4A16_ASYM", 0.75, 1e-4), ("W8A8", 1.25, 0.01), ("FP8_DYNAMIC", 1.25, 0.01)],
)
def test_a_compressed_tensors_checkpoint(scheme, most_bytes, tolerance, tmp_path):
    model = tiny("llama", **SIZES)
    save_compressed(model, scheme, tmp_path)
    given = AutoModelForCausalLM.from_pretrained(tmp_path)
    compiled = load(given)
    assert_alike(compiled, given, tolerance)
    assert bytes_per_weight(compiled, model) < most_bytes


@pytest.mark.parametrize(("scheme", "uses_mx"), [("MXFP8", True), ("MXFP4A16", False)])
def test_an_mx_checkpoint_on_trn3(scheme, uses_mx, tmp_path):
    save_compressed(tiny("llama", **SIZES | {"hidden_size": 256}).bfloat16(), scheme, tmp_path)
    given = AutoModelForCausalLM.from_pretrained(tmp_path)
    compiled = ranvier.transformers.load(given, max_length=130, compiler_args="--target trn3 --lnc 1")
    assert_alike(compiled, given, 0.06)
    assert any("nc_matmul_mx" in package.source for package in compiled.packages.values()) == uses_mx


def test_a_torchao_checkpoint(tmp_path):
    model = tiny("llama", **SIZES)
    model.save_pretrained(tmp_path / "plain")
    settings = TorchAoConfig(ao.Int8WeightOnlyConfig(set_inductor_config=False))
    given = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=settings)
    given.save_pretrained(tmp_path / "given")
    compiled = load(tmp_path / "given")
    assert_alike(compiled, given, 1e-4)
    assert bytes_per_weight(compiled, model) < 1.25


@pytest.mark.parametrize(
    ("name", "config", "most_bytes"),
    [
        ("fp8", ao.Float8WeightOnlyConfig(set_inductor_config=False), 1.25),
        ("int4", ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(128)), 0.75),
    ],
)
def test_quantize_calls_torchao_and_leaves_the_original(name, config, most_bytes):
    model = tiny("llama", **SIZES)
    compiled = load(model, quantize=name)
    assert all(type(x) is torch.nn.Parameter for x in model.parameters())
    assert bytes_per_weight(compiled, model) < most_bytes
    ao.quantize_(model.model, config)
    assert_alike(compiled, model, 1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_quantize_reaches_weights_outside_linear_layers(kind):
    model = tiny(kind, **SIZES, **(EXPERTS if "moe" in kind else {"n_positions": 8, "tie_word_embeddings": False}))
    compiled = load(model, quantize="int8")
    assert_alike(compiled, model, 0.05)
    assert bytes_per_weight(compiled, model) < 1.3


def test_refusals(tmp_path):
    model = tiny("llama", **SIZES)
    with pytest.raises(Error, match="quantize must be 'fp8', 'int8', 'int4'"):
        load(model, quantize="int3")
    save_in_fp8(model, tmp_path / "fp8")
    with pytest.raises(Error, match="already quantised"):
        load(tmp_path / "fp8", quantize="int8")
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    model.config.save_pretrained(tmp_path / "gptq")
    with pytest.raises(Error, match="quantised by gptq"):
        load(tmp_path / "gptq")
    encoder = ranvier.transformers.load(tiny("bert", AutoModel), quantize="int8")
    with pytest.raises(Error, match="quantised encoder"):
        encoder.save_pretrained(tmp_path / "encoder")
