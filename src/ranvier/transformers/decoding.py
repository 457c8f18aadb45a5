"""Chooses the entry points of a generating model, and compiles them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from ranvier.errors import UnsupportedError, notify
from ranvier.torch import Example, trace_module
from ranvier.torch.errors import InputValueError
from ranvier.transformers import recurrent, trial
from ranvier.transformers.common import Flags, in_float32, moved_to
from ranvier.transformers.decoder import Decoder, Rows, Sizes
from ranvier.transformers.quantised.twins import unrounded
from ranvier.transformers.recurrent import RecurrentDecoder, RecurrentSteps
from ranvier.transformers.steps import Steps
from ranvier.transformers.trial import TRIAL_LENGTH, Unfit
from ranvier.transformers.uncached import UncachedDecoder, UncachedSteps

DECODERS = {each.kind: each for each in (Decoder, RecurrentDecoder, UncachedDecoder)}
CHUNK = 256
"""With fewer tokens, a step waits for its weights and takes hardly less time."""
_GROWTH = (1, 4, 16)
_SPANS = (1024, 4096, 16384)
_KEYS_AND_VALUES = {DynamicLayer, DynamicSlidingWindowLayer, DummyLayer}


class _Way(NamedTuple):
    decoder: type[Decoder]
    make_steps: Callable[[], Steps]
    buckets: Sequence[int]
    trial_buckets: Sequence[int]
    drawback: str = ""


def compile_decoder(model: PreTrainedModel, max_length: int, batch_size: int, ranks: int, flags: Flags) -> Decoder:
    _check_length(model, max_length)
    _check_rotations(model, max_length)
    source_shape = _source_shape(model, max_length) if model.config.is_encoder_decoder else None
    masks_source = source_shape is not None and model.get_encoder().main_input_name == "input_ids"
    rows = trial.trial_rows(model, source_shape, masks_source)
    sizes = Sizes(
        max_length=max_length,
        batch_size=batch_size,
        buckets=[],
        spans=[*(span for span in _SPANS if 2 * span <= max_length), max_length],
        source_length=source_shape and source_shape[0],
        masks_source=masks_source,
        counts_padding=True,
        ranks=ranks,
    )
    causes: list[str] = []
    for way in _ways(model, rows, max_length, source_shape):
        try:
            decoder = _compile(way.decoder, *_tried(way, sizes, rows), rows, flags)
        except Unfit as cause:
            causes.append(str(cause))
            continue
        if way.drawback:
            notify(f"{type(model).__name__} is slow, as {way.drawback}. That is because {causes[0]}.")
        return decoder
    raise _refusal(model, causes[-1])


def _ways(model: PreTrainedModel, rows: Rows, length: int, source_shape: tuple[int, int] | None) -> Iterator[_Way]:
    """From the quickest."""
    layers = DynamicCache(config=model.config).layers
    others = {type(layer) for layer in layers} - _KEYS_AND_VALUES
    buckets = [CHUNK * factor for factor in _GROWTH if CHUNK * factor <= length] or [length]
    tokens, positions, _, last, source, _ = moved_to(model.device, rows.prefill_inputs(2, 2))

    # A run on two tokens tells the shape of all that the model caches.
    def with_keys() -> Steps:
        if others:
            raise Unfit(f"its cache has a {min(kind.__name__ for kind in others)}")
        steps = Steps(model, len(layers), length, source_shape)
        steps.prefill(tokens, positions, None, last, source)
        if not steps.has_keys:
            raise Unfit("it keeps nothing in the cache that it is given")
        return steps

    def with_state() -> Steps:
        model(input_ids=tokens, cache=(cache := DynamicCache(config=model.config)), use_cache=True)
        return RecurrentSteps(model, cache, length)

    if others and others <= recurrent.LAYERS and not source_shape:
        yield _Way(RecurrentDecoder, with_state, [width for width in recurrent.WIDTHS if width <= length], [3])
        yield _Way(RecurrentDecoder, with_state, [], [], "a prompt runs one token at a time")
    else:
        yield _Way(Decoder, with_keys, buckets, [4, TRIAL_LENGTH])
    uncached = partial(UncachedSteps, model, 0, length, source_shape)
    drawback = "each new token runs its whole sequence again"
    yield _Way(UncachedDecoder, uncached, sorted({*buckets, length}), [4, TRIAL_LENGTH], drawback)


def _tried(way: _Way, sizes: Sizes, rows: Rows) -> tuple[Steps, Sizes]:
    """The steps, if they give the model's own logits. On the meta device they need only run."""
    try:
        steps = way.make_steps()
        sizes = replace(sizes, buckets=list(way.buckets), spans=sizes.spans if steps.has_keys else [0])
        if steps.model.device.type == "meta":
            return steps, sizes
        # Over the whole cache, since some models place their window by its length.
        small = replace(sizes, batch_size=1, buckets=list(way.trial_buckets), spans=sizes.spans[-1:])
        with in_float32(), unrounded(steps.model):
            return steps, replace(sizes, counts_padding=trial.try_out(way.decoder, way.make_steps(), small, rows))
    except (Unfit, MemoryError):
        raise
    except Exception as error:  # Whatever a model raises, it means that this way is not for it.
        raise Unfit(f"it fails with tensors of fixed size ({type(error).__name__}: {error})") from error


def _compile(decoder: type[Decoder], steps: Steps, sizes: Sizes, rows: Rows, flags: Flags) -> Decoder:
    steps.resize(sizes.batch_size)
    calls = decoder.calls(sizes, rows.map(lambda part: part[[0] * sizes.batch_size]))
    if sizes.batch_size > 1 and decoder is not UncachedDecoder:
        calls["reorder"] = "reorder", (torch.arange(sizes.batch_size),)
    device = steps.model.device
    examples = {name: Example(method, *moved_to(device, inputs)) for name, (method, inputs) in calls.items()}
    try:
        return decoder(trace_module(steps, examples, compiler_args=flags), sizes)
    except UnsupportedError as error:
        if error.code != "data-dependent" or decoder is UncachedDecoder:
            raise
        raise Unfit("its Python code needs the number of tokens in its cache") from error


def _refusal(model: PreTrainedModel, cause: str) -> UnsupportedError:
    advice = "ranvier.torch.trace can still compile a call with use_cache=False."
    return UnsupportedError("unsupported-model", f"{type(model).__name__} cannot generate, because {cause}. {advice}")


def _check_length(model: PreTrainedModel, max_length: int) -> None:
    """Too few positions would otherwise show only in the middle of a long answer."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if limit and 0 < limit < max_length and not getattr(config, "rope_parameters", None):  # Rotations have no end.
        problem = f"{type(model).__name__} has {limit} positions, which is fewer than max_length={max_length}"
        raise InputValueError("bad-option", f"{problem}. Load it with a smaller one.")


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
