"""Compiles the steps of a generating model, once it has shown that they give the model's own logits."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from ranvier.errors import Error, UnsupportedError
from ranvier.torch import Example, trace_module
from ranvier.torch.errors import InputValueError
from ranvier.transformers.common import Flags, agree
from ranvier.transformers.decoder import Decoder, Rows, Sizes, default_positions
from ranvier.transformers.steps import Steps, arguments_for

CHUNK = 256
"""With fewer tokens, a step waits for its weights and takes hardly less time."""
_GROWTH = (1, 4, 16)
_SPANS = (1024, 4096, 16384)
TRIAL_LENGTH = 8
_TRIAL_SOURCE = 4


def compile_decoder(model: PreTrainedModel, max_length: int, batch_size: int, flags: Flags) -> Decoder:
    _check_rotations(model, max_length)
    source_shape = _source_shape(model, max_length) if model.config.is_encoder_decoder else None
    masks_source = source_shape is not None and model.get_encoder().main_input_name == "input_ids"
    steps = Steps(model, _count_layers(model), max_length, source_shape)
    rows = _trial_rows(model, source_shape, masks_source)
    try:
        counts_padding = _try_out(steps, rows, max_length)
    except Error:
        raise
    except Exception as error:
        raise _refusal(model, f"it fails with a cache of fixed size ({type(error).__name__}: {error})") from error
    for store in steps.stores():
        store.allocate(batch_size, store.keys, store.values)

    buckets = [CHUNK * factor for factor in _GROWTH if CHUNK * factor <= max_length] or [max_length]
    spans = [*(span for span in _SPANS if 2 * span <= max_length), max_length]
    sizes = Sizes(
        max_length, batch_size, buckets, spans, source_shape and source_shape[0], masks_source, counts_padding
    )
    rows = rows.map(lambda part: part[[0] * batch_size])

    def example(method: str, *inputs: Any) -> Example:
        return Example(method, *_on(model.device, inputs))

    examples = {f"prefill_{width}": example("prefill", *rows.prefill_inputs(1, width)) for width in buckets}
    examples |= {f"decode_{span}": example("extend", *rows.extend_inputs(1, 2, 1, span)) for span in spans}
    if sizes.can_extend:
        examples["extend"] = example("extend", *rows.extend_inputs(0, 2, buckets[0], max_length))
    if batch_size > 1:
        examples["reorder"] = example("reorder", torch.arange(batch_size))
    return Decoder(trace_module(steps, examples, compiler_args=flags), sizes)


def _on(device: torch.device, inputs: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(device), inputs)


def _refusal(model: PreTrainedModel, cause: str) -> UnsupportedError:
    advice = "ranvier.torch.trace can still compile a call with use_cache=False."
    return UnsupportedError("unsupported-model", f"{type(model).__name__} cannot generate, because {cause}. {advice}")


def _count_layers(model: PreTrainedModel) -> int:
    layers = DynamicCache(config=model.config).layers
    others = {type(layer) for layer in layers} - {DynamicLayer, DynamicSlidingWindowLayer, DummyLayer}
    if others:
        kinds = ", ".join(sorted(kind.__name__ for kind in others))
        raise _refusal(model, f"its cache holds more than keys and values for each token ({kinds})")
    return len(layers)


def _check_rotations(model: PreTrainedModel, max_length: int) -> None:
    """LongRoPE picks its frequencies by the length so far, so a prompt in chunks would get two sets of them."""
    parameters = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            limit = rope["original_max_position_embeddings"]
            if max_length > limit:
                problem = f"{type(model).__name__} changes its rotary frequencies after {limit} tokens"
                raise UnsupportedError("unsupported-model", f"{problem}. Load it with max_length={limit} or less.")


def _source_shape(model: PreTrainedModel, max_length: int) -> tuple[int, int]:
    """Of one row of the encoder's output."""
    encoder = model.get_encoder()
    config, kind = encoder.config, encoder.main_input_name
    if kind == "input_ids":
        return max_length, config.hidden_size
    if kind == "pixel_values" and (size := getattr(config, "image_size", None)):
        sides = (size, size) if isinstance(size, int) else size
        image = torch.zeros(1, getattr(config, "num_channels", 3), *sides, dtype=model.dtype, device=model.device)
        _, length, width = encoder(pixel_values=image)[0].shape
        return length, width
    if length := getattr(config, "max_source_positions", None):
        return length, config.hidden_size
    raise _refusal(model, f"its config does not fix the length of its {kind}")


def _trial_rows(model: PreTrainedModel, source_shape: tuple[int, int] | None, masks_source: bool) -> Rows:
    """One row, padded on the left. Its source is padded on the right."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    tokens = torch.randint(min(vocabulary, 1000), (1, TRIAL_LENGTH), generator=generator)
    mask = (torch.arange(TRIAL_LENGTH)[None] > 0).long()
    source = source_mask = None
    if source_shape:
        source = torch.randn(1, *source_shape, generator=generator).to(model.dtype)
        source_mask = (torch.arange(source_shape[0])[None] < _TRIAL_SOURCE).long() if masks_source else None
    return Rows(tokens, default_positions(mask, True), mask, source, source_mask)


def _try_out(steps: Steps, rows: Rows, max_length: int) -> bool:
    """Runs each step in eager PyTorch, which also shapes the stores. Gives `Sizes.counts_padding`."""
    model = steps.model
    tokens, positions, _, last, source, _ = _on(model.device, rows.prefill_inputs(2, 2))
    steps.prefill(tokens, positions, None, last, source)
    if not steps.stores():
        raise _refusal(model, "it keeps no keys and values in the cache that it is given")
    if model.device.type == "meta":
        return True

    def own_logits(positions: Tensor | None) -> Tensor:
        source = rows.source if rows.source is None or rows.source_mask is None else rows.source[:, :_TRIAL_SOURCE]
        arguments = arguments_for(model, rows.tokens, positions, rows.mask, source, None)
        logits: Tensor = model(**arguments, use_cache=False).logits
        return logits

    expected = own_logits(rows.positions)
    found = [
        steps.prefill(*rows.prefill_inputs(3, 5)),
        steps.extend(*rows.extend_inputs(3, 6, 4, max_length)),
        steps.extend(*rows.extend_inputs(6, 7, 1, TRIAL_LENGTH)),
    ]
    if not all(agree(x[:, 0], expected[:, end - 1], model.dtype) for x, end in zip(found, (3, 6, 7), strict=True)):
        cause = (
            "its logits change with a cache of fixed size: a token sees later ones, or depends on the cache's length"
        )
        raise _refusal(model, cause)
    _check_last_position(steps, rows, max_length)
    by_default = own_logits(None)[:, 1:]
    if agree(expected[:, 1:], by_default, torch.float32):
        return True
    if agree(own_logits(default_positions(rows.mask, False))[:, 1:], by_default, torch.float32):
        return False
    raise _refusal(model, "it numbers its positions in a way of its own")


def _check_last_position(steps: Steps, rows: Rows, max_length: int) -> None:
    """A table of positions that is too short would otherwise show only in the middle of a long answer."""
    last = torch.tensor(max_length - 1)
    mask = torch.ones(1, max_length, dtype=torch.long)
    try:
        steps.extend(rows.tokens[:, :1], last.view(1, 1), mask, last, None, rows.source_mask)
    except (IndexError, RuntimeError) as error:
        problem = f"{type(steps.model).__name__} has fewer positions than max_length={max_length} ({error})"
        raise InputValueError("bad-option", f"{problem}. Its config gives their number.") from error
