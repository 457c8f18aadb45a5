"""Small forms of diffusers' models. An input is given by its shape, or as the value itself."""

import diffusers
import torch

STEP = {"timestep": torch.tensor([3, 500])}
IMAGE, VIDEO, TEXT = (2, 4, 8, 8), (2, 4, 2, 4, 4), (2, 5, 16)
BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
CROSS = BLOCKS | {"cross_attention_dim": 16, "attention_head_dim": 2}
DOWN = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
UP = {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
CODEC = BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4, "num_layers": 1}
DENOISING = STEP | {"sample": IMAGE, "encoder_hidden_states": TEXT}
PATCHES = STEP | {"hidden_states": IMAGE, "encoder_hidden_states": TEXT}
FRAMES = STEP | {"hidden_states": VIDEO, "encoder_hidden_states": TEXT}
PICTURE = {"sample": (1, 3, 8, 8)}
MASK = torch.arange(5) < torch.tensor([[5], [3]])
PLACES = {"img_ids": (6, 3), "txt_ids": (5, 3)}

MODELS = {
    "UNet2DModel": (
        BLOCKS | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D",) * 2},
        STEP | {"sample": (2, 3, 8, 8)},
    ),
    "UNet2DConditionModel": (CROSS | DOWN | UP, DENOISING),
    "UNet3DConditionModel": (
        CROSS | {"down_block_types": ("DownBlock3D",) * 2, "up_block_types": ("UpBlock3D",) * 2},
        DENOISING | {"sample": VIDEO},
    ),
    "ControlNetModel": (
        CROSS | DOWN | {"conditioning_embedding_out_channels": (4, 8)},
        DENOISING | {"controlnet_cond": (2, 3, 16, 16)},
    ),
    "T2IAdapter": ({"channels": [8, 16], "num_res_blocks": 1, "downscale_factor": 2}, {"x": (1, 3, 8, 8)}),
    "AutoencoderKL": (CODEC, PICTURE),
    "VQModel": (CODEC | {"num_vq_embeddings": 16}, PICTURE),
    "AutoencoderTiny": (
        {f"{part}_block_out_channels": (8, 8) for part in ("encoder", "decoder")}
        | {"num_encoder_blocks": (1, 1), "num_decoder_blocks": (1, 1)},
        PICTURE,
    ),
    "AutoencoderOobleck": (
        {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4}
        | {"downsampling_ratios": [2], "channel_multiples": [1]},
        {"sample": (1, 2, 32)},
    ),
    "AutoencoderKLWan": (
        {"base_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [True]},
        {"sample": (1, 3, 1, 8, 8)},
    ),
    "Transformer2DModel": (HEADS | {"norm_num_groups": 2, "cross_attention_dim": 16}, PATCHES),
    "DiTTransformer2DModel": (
        HEADS | {"sample_size": 8},
        STEP | {"hidden_states": IMAGE, "class_labels": torch.tensor([1, 7])},
    ),
    "PixArtTransformer2DModel": (
        HEADS | {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 16},
        PATCHES | {"encoder_attention_mask": MASK},
    ),
    "SD3Transformer2DModel": (
        HEADS | {"joint_attention_dim": 16, "caption_projection_dim": 16, "pooled_projection_dim": 8},
        PATCHES | {"pooled_projections": (2, 8)},
    ),
    "FluxTransformer2DModel": (
        HEADS
        | {"num_single_layers": 1, "joint_attention_dim": 16, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)},
        PATCHES
        | PLACES
        | {"hidden_states": (2, 6, 4), "pooled_projections": (2, 8), "timestep": torch.tensor([0.1, 1])},
    ),
    "SanaTransformer2DModel": (
        HEADS
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
        | {"caption_channels": 16, "sample_size": 8},
        PATCHES,
    ),
    "CogVideoXTransformer3DModel": (
        HEADS
        | {"text_embed_dim": 16, "time_embed_dim": 8, "max_text_seq_length": 5}
        | {"sample_width": 4, "sample_height": 4, "sample_frames": 5},
        FRAMES | {"hidden_states": (2, 2, 4, 4, 4)},
    ),
    "WanTransformer3DModel": (HEADS | {"attention_head_dim": 12, "text_dim": 16, "freq_dim": 8, "ffn_dim": 16}, FRAMES),
    "LTXVideoTransformer3DModel": (
        HEADS | {"cross_attention_dim": 16, "caption_channels": 16},
        FRAMES | {"hidden_states": (2, 8, 4), "encoder_attention_mask": MASK, "num_frames": 2, "height": 2, "width": 2},
    ),
    "PriorTransformer": (
        {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "embedding_dim": 16, "num_embeddings": 5},
        STEP | {"hidden_states": (2, 16), "proj_embedding": (2, 16), "encoder_hidden_states": TEXT},
    ),
}


def names():
    return list(MODELS)


def build(name):
    settings, given = MODELS[name]
    model = getattr(diffusers, name)(**settings).eval()
    return model, lambda: {key: torch.randn(x) if isinstance(x, tuple) else x for key, x in given.items()}
