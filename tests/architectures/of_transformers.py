"""Builds each architecture of transformers small, by shrinking the sizes that its config names."""

import inspect

import torch
from transformers import AutoConfig, AutoModel, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MOST_WEIGHTS = 3_000_000
BATCH, LENGTH, VOCABULARY = 2, 8, 64

SIZES = {
    32: """
        hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim projection_dim
        pooler_hidden_size true_hidden_size intra_bottleneck_size input_embedding_size output_embedding_size lru_width
        attention_hidden_size entity_emb_size output_hidden_size image_size projection_size max_source_positions
        mamba_d_ssm cross_attention_hidden_size
    """,
    48: """
        intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff d_inner n_inner hidden_dim dff ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp mlp_dim
        expert_ffn_hidden_size dense_intermediate_size feed_forward_size
    """,
    2: """
        num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers num_experts_per_tok moe_topk moe_k num_key_value_heads num_kv_heads
    """,
    4: """
        num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts rotary_dim sliding_window num_frames linear_num_key_heads
        linear_num_value_heads num_conv_pos_embedding_groups attention_window chunk_size mamba_chunk_size
    """,
    8: """
        head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim patch_size state_size
        linear_key_head_dim linear_value_head_dim mamba_d_state num_conv_pos_embeddings mamba_n_heads num_queries
    """,
    16: "kv_lora_rank q_lora_rank",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size",
    128: "max_position_embeddings n_positions",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
WIDTHS_BY_STAGE = ("hidden_sizes", "conv_dim", "embed_dims", "neck_hidden_sizes")


class NotBuilt(Exception):
    """These rules find no small form of the model that eager PyTorch runs."""


def names():
    return list(MODEL_MAPPING_NAMES)


def shrunk(config, kept):
    """The settings that differ from the defaults."""
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = type(value)(**shrunk(value, kept))
        elif name in kept:
            continue
        elif type(value) is int and name in SIZE_OF:
            settings[name] = min(value, SIZE_OF[name]) if value > 0 else value
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            settings[name] = 1
        elif isinstance(value, list | tuple) and name == "depths":
            settings[name] = [1] * len(value)
        elif isinstance(value, list | tuple) and name in WIDTHS_BY_STAGE:
            settings[name] = [max(width // 8, 1) for width in value]
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = SIZE_OF["num_attention_heads"]
    if "embed_dim" in settings and "depths" in settings:
        settings["embed_dim"] = 24
    return settings


def inputs(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 32
    image = (getattr(vision, "num_channels", 3), *(side if isinstance(side, list | tuple) else (side, side)))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])).long()
    drawn = {}
    if "input_ids" in takes:
        drawn = {"input_ids": torch.randint(3, 20, (BATCH, LENGTH)), "attention_mask": mask}
    if "pixel_values" in takes and (not drawn or "return_loss" in takes or model.main_input_name == "pixel_values"):
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        drawn["pixel_values"] = torch.randn(BATCH, *frames, *image)
    if model.main_input_name == "input_values":
        drawn = {"input_values": torch.randn(BATCH, 1600)}
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        drawn = {"input_features": torch.randn(BATCH, config.num_mel_bins, 64)}
    if "decoder_input_ids" in takes:
        drawn["decoder_input_ids"] = torch.randint(3, 20, (BATCH, 5))
    return {name: value for name, value in (drawn | {"use_cache": False}).items() if name in takes}


def build(name):
    """The model, and a function that draws its keyword arguments."""
    problem = None
    for kept in (), ("head_dim", "patch_size", "image_size"):
        try:
            default = AutoConfig.for_model(name)
            config = type(default)(**shrunk(default, kept))
            with torch.device("meta"):
                weights = sum(x.numel() for x in AutoModel.from_config(config).parameters())
            if weights > MOST_WEIGHTS:
                raise NotBuilt(f"it still has {weights:,} weights")
            model = AutoModel.from_config(config).eval()
            with torch.no_grad():
                model(**inputs(model))
        except Exception as error:
            problem = problem or error
        else:
            return model, lambda model=model: inputs(model)
    raise NotBuilt(f"{type(problem).__name__}: {problem}")
