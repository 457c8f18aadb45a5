"""Chooses the entry points of a generating model, and compiles them."""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from ranvier.errors import Error, UnsupportedError
from ranvier.torch import Example, trace_module
from ranvier.transformers import recurrent, trial
from ranvier.transformers.common import Flags, InFloat32, moved_to
from ranvier.transformers.decoder import Decoder, Rows, Sizes
from ranvier.transformers.recurrent import RecurrentDecoder, RecurrentSteps
from ranvier.transformers.steps import Steps
from ranvier.transformers.trial import TRIAL_LENGTH, refusal

CHUNK = 256
"""With fewer tokens, a step waits for its weights and takes hardly less time."""
_GROWTH = (1, 4, 16)
_SPANS = (1024, 4096, 16384)
_KEYS_AND_VALUES = {DynamicLayer, DynamicSlidingWindowLayer, DummyLayer}

Calls = dict[str, tuple[str, tuple[Any, ...]]]
"""For each entry point, the method of the steps and its example inputs."""


def compile_decoder(model: PreTrainedModel, max_length: int, batch_size: int, ranks: int, flags: Flags) -> Decoder:
    _check_rotations(model, max_length)
    source_shape = _source_shape(model, max_length) if model.config.is_encoder_decoder else None
    masks_source = source_shape is not None and model.get_encoder().main_input_name == "input_ids"
    rows, counts_padding = trial.trial_rows(model, source_shape, masks_source), True
    try:
        steps = _shaped_steps(model, rows, max_length, source_shape)
        if model.device.type != "meta":
            with InFloat32():
                counts_padding = trial.try_out(_shaped_steps(model, rows, TRIAL_LENGTH, source_shape), rows)
            trial.check_last_position(steps, rows, max_length)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise refusal(model, f"it fails with a cache of fixed size ({type(error).__name__}: {error})") from error
    steps.resize(batch_size)

    is_recurrent = isinstance(steps, RecurrentSteps)
    widths = recurrent.WIDTHS if is_recurrent else [CHUNK * factor for factor in _GROWTH]
    sizes = Sizes(
        max_length=max_length,
        batch_size=batch_size,
        buckets=[width for width in widths if width <= max_length] or [max_length],
        spans=[*(span for span in _SPANS if 2 * span <= max_length), max_length] if steps.has_keys else [0],
        source_length=source_shape and source_shape[0],
        masks_source=masks_source,
        counts_padding=counts_padding,
        is_recurrent=is_recurrent,
        ranks=ranks,
    )
    rows = rows.map(lambda part: part[[0] * batch_size])
    calls = _recurrent_calls(sizes, rows) if is_recurrent else _calls(sizes, rows)
    if batch_size > 1:
        calls["reorder"] = "reorder", (torch.arange(batch_size),)
    examples = {name: Example(method, *moved_to(model.device, inputs)) for name, (method, inputs) in calls.items()}
    return (RecurrentDecoder if is_recurrent else Decoder)(trace_module(steps, examples, compiler_args=flags), sizes)


def _calls(sizes: Sizes, rows: Rows) -> Calls:
    calls = {f"prefill_{width}": ("prefill", rows.prefill_inputs(1, width)) for width in sizes.buckets}
    calls |= {f"decode_{span}": ("extend", rows.extend_inputs(1, 2, 1, span)) for span in sizes.spans}
    if sizes.can_extend:
        calls["extend"] = "extend", rows.extend_inputs(0, 2, sizes.buckets[0], sizes.max_length)
    return calls


def _recurrent_calls(sizes: Sizes, rows: Rows) -> Calls:
    calls = {f"decode_{span}": ("extend", recurrent.inputs_for(rows, 1, 2, 1, span)) for span in sizes.spans}
    for width in sizes.buckets:
        calls[f"extend_{width}"] = "extend", recurrent.inputs_for(rows, 0, 2, width, sizes.spans[-1])
    return calls | {"clear": ("clear", ())}


def _shaped_steps(model: PreTrainedModel, rows: Rows, length: int, source_shape: tuple[int, int] | None) -> Steps:
    """Runs the model on two tokens, which tells the shape of all that it caches."""
    cache = DynamicCache(config=model.config)
    kinds = {type(layer) for layer in cache.layers} - _KEYS_AND_VALUES
    if others := sorted(kind.__name__ for kind in (kinds if source_shape else kinds - recurrent.LAYERS)):
        raise refusal(model, f"its cache holds more than keys, values and recurrent state ({', '.join(others)})")
    tokens, positions, _, last, source, _ = moved_to(model.device, rows.prefill_inputs(2, 2))
    steps: Steps
    if kinds:
        model(input_ids=tokens, cache=cache, use_cache=True)
        steps = RecurrentSteps(model, cache, length)
    else:
        steps = Steps(model, len(cache.layers), length, source_shape)
        steps.prefill(tokens, positions, None, last, source)
    if not list(steps.cache.buffers()):
        raise refusal(model, "it keeps nothing in the cache that it is given")
    return steps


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
    raise refusal(model, f"its config does not fix the length of its {kind}")
