"""Compiles SDXL without weights, and models the time for one image: `python benchmarks/diffusion.py [FLAGS]`."""

import sys
import time

import diffusers
import torch
import transformers

import ranvier.diffusers

HEIGHT, WIDTH, STEPS = 1216, 832, 50


def text_encoder(kind, width, layers, activation):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    depth = {"num_hidden_layers": layers, "num_attention_heads": width // 64}
    return kind(transformers.CLIPTextConfig(**sizes, **depth, hidden_act=activation))


def sdxl():
    """With the sizes of stable-diffusion-xl-base-1.0."""
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=[320, 640, 1280],
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            transformer_layers_per_block=[1, 2, 10],
            attention_head_dim=[5, 10, 20],
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
        vae = diffusers.AutoencoderKL(
            block_out_channels=[128, 256, 512, 512],
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            layers_per_block=2,
        )
        first = text_encoder(transformers.CLIPTextModel, 768, 12, "quick_gelu")
        second = text_encoder(transformers.CLIPTextModelWithProjection, 1280, 32, "gelu")
    tokenizer = transformers.CLIPTokenizer({"<|startoftext|>": 0, "<|endoftext|>": 1}, [], model_max_length=77)
    networks = [network.bfloat16() for network in (vae, first, second)]
    scheduler = diffusers.EulerDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(*networks, tokenizer, tokenizer, unet.bfloat16(), scheduler)


def main():
    pipeline = sdxl()
    print(f"The UNet has {pipeline.unet.num_parameters():,} parameters")
    start = time.process_time()
    compiled = ranvier.diffusers.load(
        pipeline,
        height=HEIGHT,
        width=WIDTH,
        example_kwargs={"num_inference_steps": STEPS},
        compiler_args=["--no_cache", *sys.argv[1:]],
    )
    print(f"Compiled for {WIDTH} x {HEIGHT} in {time.process_time() - start:.0f} s of processor time", flush=True)
    print(compiled.profile())


if __name__ == "__main__":
    main()
