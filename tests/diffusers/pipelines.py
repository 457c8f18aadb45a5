"""Pipelines of each family, with a few small layers and random weights."""

import string

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

WIDTH = 16


def tokenizer():
    words = ["<|startoftext|>", "<|endoftext|>", *(x + end for x in string.ascii_lowercase for end in ("", "</w>"))]
    return transformers.CLIPTokenizer({word: index for index, word in enumerate(words)}, [], model_max_length=8)


def clip(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "projection_dim": WIDTH, "num_attention_heads": 2}
    tokens = {"vocab_size": 54, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "max_position_embeddings": 8}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=1, **sizes, **tokens)).eval()


def vae(**more):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"],
        "up_block_types": ["UpDecoderBlock2D"],
        "block_out_channels": [8],
    }
    return diffusers.AutoencoderKL(**blocks, norm_num_groups=2, mid_block_add_attention=False, **more).eval()


def unet(**more):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {
        "block_out_channels": [8],
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "sample_size": 64,
    }
    return diffusers.UNet2DConditionModel(**blocks | sizes | {"cross_attention_dim": WIDTH} | more).eval()


def stable_diffusion(kind=diffusers.StableDiffusionPipeline, **more):
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    return kind(vae(), clip(), tokenizer(), unet(**more), scheduler, None, None, requires_safety_checker=False)


def inpainting():
    return stable_diffusion(diffusers.StableDiffusionInpaintPipeline, in_channels=9)


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    denoiser = unet(cross_attention_dim=2 * WIDTH, projection_class_embeddings_input_dim=24 + WIDTH, **added)
    encoders = clip(), clip(transformers.CLIPTextModelWithProjection)
    scheduler = diffusers.EulerDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(vae(), *encoders, tokenizer(), tokenizer(), denoiser, scheduler)


def flux():
    layers = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    inputs = {
        "in_channels": 16,
        "joint_attention_dim": WIDTH,
        "pooled_projection_dim": WIDTH,
        "axes_dims_rope": (2, 2, 4),
    }
    denoiser = diffusers.FluxTransformer2DModel(**layers, **inputs, guidance_embeds=True).eval()
    config = transformers.T5Config(vocab_size=54, d_model=WIDTH, d_kv=8, d_ff=WIDTH, num_layers=1, num_heads=2)
    t5, scheduler = transformers.T5EncoderModel(config).eval(), diffusers.FlowMatchEulerDiscreteScheduler()
    decoder = vae(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)
    return diffusers.FluxPipeline(scheduler, decoder, clip(), tokenizer(), t5, tokenizer(), denoiser)


def picture(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="uint8"))


def draw(pipeline, prompt="a cat", **more):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipeline(prompt, **{"num_inference_steps": 2, "generator": generator, "output_type": "np"} | more).images
