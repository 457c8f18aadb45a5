"""The `forward` that transformers' `generate()` calls.

The keys and values are on the device. The `DynamicCache` that goes in and out holds the tokens and their positions in
their place, so that copying, cropping and reordering it mean what they always do.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from ranvier.torch.errors import InputValueError
from ranvier.transformers.common import lengthened
from ranvier.transformers.decoder import Decoder, Rows, Sizes, default_positions
from ranvier.transformers.encoder import Encoder


def forward(decoder: Decoder, encoder: Encoder | None, arguments: dict[str, Any]) -> Any:
    given = {name: value for name, value in arguments.items() if value is not None}
    cache = given.pop("cache", given.pop("past_key_values", None))
    use_cache, keep = given.pop("use_cache", True), given.pop("logits_to_keep", 0)
    states = source = source_mask = None
    if encoder:
        states, source_mask = _encoded(encoder, given)
        source, source_mask = _fitted(decoder.sizes, states, source_mask)
    prefix = "decoder_" if encoder else ""
    tokens, mask, positions = (given.pop(prefix + x, None) for x in ("input_ids", "attention_mask", "position_ids"))
    if others := [name for name, value in given.items() if not _asks_nothing(name, value)]:
        raise _wrong(f"a compiled model gives logits from tokens, and does not take {others[0]}. Leave it out.")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
        raise _wrong(f"{prefix}input_ids must be a tensor of [batch, length] integers, with at least one token.")
    if source is not None and len(source) != len(tokens):
        raise _wrong(f"the encoder's input has {len(source)} rows, and decoder_input_ids has {len(tokens)}.")

    old_tokens, old_positions, old_mask = _history(cache, len(tokens))
    seen, new = old_tokens.shape[1], tokens.shape[1]
    tokens = torch.cat([old_tokens, tokens.long()], 1)
    mask = lengthened(old_mask, seen + new, 1) if mask is None else (mask != 0).long()
    if mask.shape != tokens.shape:
        raise _wrong(f"{prefix}attention_mask is {list(mask.shape)}, and must be {list(tokens.shape)} with the cache.")
    if positions is None:
        positions = default_positions(mask, decoder.sizes.counts_padding)[:, seen:]
    else:
        if positions.ndim == 3 and (positions == positions[0]).all():
            positions = positions[0]  # A model that also sees images has one for each axis, all alike for text.
        _check_positions(positions, len(tokens), new, max(decoder.sizes.max_length, seen + new))
    positions = torch.cat([old_positions, positions.long().expand(len(tokens), new)], 1)

    rows = Rows(tokens, positions, mask, source, source_mask)
    if isinstance(keep, int):
        logits = decoder.logits(rows, seen, min(keep or new, new))
    else:
        logits = decoder.logits(rows, seen, new)[:, keep]
    if cache is None and use_cache:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if encoder else DynamicCache()
    if cache is not None:
        _record(cache, rows)
    outputs: dict[str, Any] = {"logits": logits, "cache": cache}
    return (
        Seq2SeqLMOutput(**outputs, encoder_last_hidden_state=states) if encoder else CausalLMOutputWithPast(**outputs)
    )


def _asks_nothing(name: str, value: Any) -> bool:
    """A flag that is off, or what stands for images in a prompt that has none."""
    if isinstance(value, Tensor):
        return name == "mm_token_type_ids" and not value.any()
    return value is False or (isinstance(value, dict) and not value)


def _wrong(message: str) -> InputValueError:
    return InputValueError("wrong-inputs", message)


def _check_positions(positions: Tensor, count: int, new: int, limit: int) -> None:
    if positions.shape not in ((1, new), (count, new)):
        raise _wrong(f"position_ids is {list(positions.shape)}, and must be {[count, new]}.")
    if positions.min() < 0 or positions.max() >= limit:
        raise _wrong(f"position_ids must be from 0 to {limit - 1}. Load the model with a larger max_length.")


def _encoded(encoder: Encoder, given: dict[str, Any]) -> tuple[Any, Tensor | None]:
    """Takes the encoder's arguments out of `given`. Gives its output, and its mask."""
    name = encoder.model.main_input_name
    inputs, mask, outputs = (given.pop(key, None) for key in (name, "attention_mask", "encoder_outputs"))
    if outputs is None:
        outputs = encoder.call("forward", {name: inputs, "attention_mask": mask})
    return outputs[0], mask


def _fitted(sizes: Sizes, states: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The encoder's output at the length that the decoder was compiled for."""
    length, room = states.shape[1], sizes.source_length or 0
    if length > room or (length < room and not sizes.masks_source):
        raise _wrong(f"the encoder's output has {length} positions, and the decoder was compiled for {room}.")
    if not sizes.masks_source:
        return states, None
    mask = torch.ones(states.shape[:2], dtype=torch.long) if mask is None else (mask != 0).long()
    return lengthened(states, room, 0), lengthened(mask, room, 0)


def _parts(cache: Any) -> list[Any]:
    is_pair = isinstance(cache, EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def _history(cache: Any, count: int) -> tuple[Tensor, ...]:
    """The tokens, positions and mask that `cache` stands for."""
    if cache is not None and not isinstance(own := _parts(cache)[0], DynamicCache):
        problem = f"a compiled model has its cache on the device, and cannot use a {type(own).__name__}"
        raise _wrong(f"{problem}. Leave out cache and cache_implementation.")
    if cache is None or not cache.get_seq_length():
        return (torch.zeros(count, 0, dtype=torch.long),) * 3
    layer = _parts(cache)[0].layers[0]
    if layer.keys.dtype is not torch.long:
        raise _wrong("the cache was filled by a model that is not compiled. Leave it out, and give all the tokens.")
    if len(layer.keys) != count:
        raise _wrong(f"the cache has {len(layer.keys)} rows, and the new tokens have {count}.")
    return layer.keys[:, 0, :, 0], *layer.values[:, 0].unbind(2)


def _record(cache: Any, rows: Rows) -> None:
    keys, values = rows.tokens[:, None, :, None], torch.stack([rows.positions, rows.mask], 2)[:, None]
    for part in _parts(cache):
        # Plain layers, since one with a sliding window would forget tokens. Some callers count on one for each.
        part.layers = [DynamicLayer() for _ in range(len(part.layers) or 1)]
        for layer in part.layers:
            layer.keys, layer.values, layer.is_initialized = keys, values, True
