"""Whole models against eager PyTorch: small twins, and under `slow` the real sizes and checkpoints."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier.compiler import compile_model
from ranvier.flags import parse
from ranvier.frontends.torch import to_model
from ranvier.torch.capture import capture
from tests.pytorch.support import assert_same, check, import_file, perturbed
from tests.support.command import python

EXAMPLES = Path(__file__).parents[2] / "examples"
REPORTS = """
    argsort_integer_column avg_pool_ceil_mode banded_attention_overlapping_chunks bidirectional_lstm_batch_first
    bilinear_resize_align_corners conv_attention_uneven_qkv_split conv_transpose_wide_stride2 dense_residual_upscaler
    depthwise_conv_concatenated_filter grid_sample_with_bounds_mask inplace_slice_box_decode matmul_same_operand_twice
    padded_decoder_extreme_mask scatter_broadcast_along_axis small_cnn_5x5_batch_sensitive strided_conv1d_long_waveform
    unfold_per_token_kernel weight_norm_grouped_conv1d
"""


@pytest.fixture(scope="module")
def workloads(shared):
    return import_file(shared / "workloads.py")


@pytest.mark.parametrize("name", REPORTS.split())
def test_reported_failures_of_the_vendors_compiler(shared, name):
    model, inputs = import_file(shared / "reports" / f"{name}.py").build()
    check(model, *inputs)


def test_a_small_sam_with_a_point_prompt():
    from transformers import SamConfig, SamModel

    vision = {"hidden_size": 32, "output_channels": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 48}
    vision |= {"image_size": 40, "patch_size": 8, "window_size": 3, "global_attn_indexes": [1], "num_pos_feats": 16}
    prompts = {"hidden_size": 32, "image_size": 40, "patch_size": 8}
    decoder = {"hidden_size": 32, "mlp_dim": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = SamModel(SamConfig(vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.2)
    check(model.eval(), torch.randn(1, 3, 40, 40), input_points=torch.tensor([[[[12.0, 30.0]]]]))


def test_a_small_pose_network_and_classifier(workloads):
    block = workloads.Residual(nn.LayerNorm(32), workloads.SelfAttention(32, 4, bias=True))
    head = [nn.ConvTranspose2d(32, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    to_map = workloads.Call(lambda tokens: tokens.mT.unflatten(2, (4, 3)))
    model = nn.Sequential(workloads.Patches(3, 32, 16, 16, 2), block, to_map, *head, nn.Linear(96, 10))
    check(perturbed(model), torch.randn(3, 3, 64, 48))


def test_a_mixture_of_experts():
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MixtralConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, use_cache=False, **sizes)
    check(MixtralModel(config).eval(), torch.randint(50, (2, 9)))


def small_clip():
    from transformers import CLIPTextConfig, CLIPTextModel

    sizes = {"hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 1, "num_attention_heads": 2}
    return perturbed(CLIPTextModel(CLIPTextConfig(vocab_size=99, bos_token_id=0, eos_token_id=2, **sizes)))


def test_clip_with_a_mask_and_hidden_states():
    ids, mask = torch.randint(3, 99, (2, 7)), (torch.arange(7) < torch.tensor([[7], [4]])).long()
    check(small_clip(), ids, attention_mask=mask, output_hidden_states=True, return_dict=True)


def test_a_diffusers_pipeline_gives_the_same_image():
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTokenizer

    small = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = UNet2DConditionModel(sample_size=4, cross_attention_dim=32, attention_head_dim=2, **small, **blocks)
    vae = AutoencoderKL(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **small)
    vocabulary = {"<|startoftext|>": 0, "a</w>": 1, "<|endoftext|>": 2, "b</w>": 3}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=5)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = perturbed(vae), small_clip(), tokenizer, perturbed(unet), scheduler
    pipeline = StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)

    def draw():
        return pipeline("a b", num_inference_steps=2, generator=torch.manual_seed(1), output_type="pt").images

    expected = draw()
    pipeline.text_encoder = ranvier.torch.trace(pipeline.text_encoder, torch.zeros(1, 5, dtype=torch.int64))
    step = torch.randn(2, 4, 4, 4), torch.tensor(1), torch.randn(2, 5, 32)
    pipeline.unet = ranvier.torch.trace(unet, step, example_kwargs={"return_dict": False})
    vae.decoder = ranvier.torch.trace(vae.decoder, torch.randn(1, 4, 4, 4))
    assert_same(draw(), expected)
    assert all(part.package.traffic.launches for part in (pipeline.text_encoder, pipeline.unet, vae.decoder))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["patch_embed_attention", "vitpose_large", "sam_vit_huge", "sdxl_vae_decoder"])
def test_full_size(workloads, name):
    model, inputs = workloads.WORKLOADS[name]()
    check(model, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [2**power for power in range(11)])
def test_small_cnn_at_every_batch(workloads, batch):
    model, (images,) = workloads.seeded(lambda: workloads.small_cnn(batch))
    actual = ranvier.torch.trace(model, images)(images)
    with torch.no_grad():
        assert_same(actual, torch.cat([model(part) for part in images.split(64)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "size", [*itertools.product(range(64, 161, 8), repeat=2), (65, 97), (127, 33), (1, 1)], ids=str
)
def test_the_vae_decoder_compiles_at_every_size(workloads, size):
    with torch.device("meta"):
        model, inputs = workloads.sdxl_vae_decoder(*size)
    compiled = compile_model(to_model(capture(model.eval(), inputs).graph), parse(None).options)
    assert compiled.outputs[0].shape == (1, 3, 8 * size[0], 8 * size[1])


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--model-type=transformer", ["--model-type=transformer", "-O1"]], ids=str)
@pytest.mark.parametrize("prompt", [{}, {"input_points": torch.tensor([[[[450.0, 600.0]]]])}], ids=["pixels", "point"])
def test_sam_with_its_real_weights(flags, prompt):
    from transformers import SamModel

    model = SamModel.from_pretrained("facebook/sam-vit-base").eval()
    check(model, torch.randn(1, 3, 1024, 1024), compiler_args=flags, **prompt)


@pytest.mark.slow
def test_an_inpainting_unet():
    from diffusers import UNet2DConditionModel

    shape = {"cross_attention_dim": 1024, "attention_head_dim": (5, 10, 20, 20), "use_linear_projection": True}
    model = perturbed(UNet2DConditionModel(sample_size=44, in_channels=9, **shape))
    check(model, torch.randn(1, 9, 64, 64), torch.tensor(500), torch.randn(1, 77, 1024))


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_examples(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, errors = python(EXAMPLES / example, timeout=3600)
    assert status == 0, errors
