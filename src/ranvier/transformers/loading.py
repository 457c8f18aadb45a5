"""`load`: from a hub id, a folder or a model to a compiled model."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from ranvier import flags
from ranvier.base import files
from ranvier.errors import InputError, UnsupportedError
from ranvier.torch.errors import InputTypeError, InputValueError
from ranvier.transformers import quantised, ranks, saving
from ranvier.transformers.common import Flags, skeleton_of
from ranvier.transformers.decoding import compile_decoder
from ranvier.transformers.encoder import Encoder
from ranvier.transformers.model import CompiledModel, compiled_model
from ranvier.transformers.saving import Parts
from ranvier.transformers.trial import TRIAL_LENGTH


def load(
    model_or_id: PreTrainedModel | files.StrPath,
    *,
    max_length: int | None = None,
    batch_size: int | None = None,
    compiler_args: Flags = None,
    quantize: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **pretrained: Any,
) -> Any:
    """Gives a `CompiledModel`, which is also an instance of the model's own class. The original is left as it was.

    `max_length` is the most tokens in a sequence, new ones included, and a model that generates needs it.
    `batch_size` is how many sequences run at once, by default 1. `example_kwargs` are the arguments of a call of the
    encoder to compile now, and not when it is first met. `quantize` is "fp8", "int8", "int4" or a config of torchao.
    Other keywords go to `from_pretrained`.
    """
    for name, value in {"max_length": max_length, "batch_size": batch_size}.items():
        if value is not None and (type(value) is not int or value < 1):
            raise InputValueError("bad-option", f"{name} must be a positive integer, and is {value!r}.")
    if isinstance(model_or_id, str | os.PathLike) and Path(model_or_id, saving.MANIFEST).is_file():
        asked = {"max_length": max_length, "batch_size": batch_size, "compiler_args": compiler_args}
        skeleton, parts = _saved(Path(model_or_id), asked | {"quantize": quantize} | pretrained)
    else:
        flags.parse(compiler_args)  # Before a long download.
        quantised.check_option(quantize)
        model = quantised.narrow_form(_original(model_or_id, pretrained), quantize)
        skeleton = skeleton_of(type(model), model.config)
        with torch.no_grad(), _evaluating(model):
            parts = _compile(model, max_length, batch_size or 1, compiler_args, is_ours=model is not model_or_id)
        if parts.decoder:
            skeleton.generation_config = copy.deepcopy(model.generation_config)
    if example_kwargs is not None:
        if parts.encoder is None:
            problem = f"example_kwargs is for an encoder, and {type(skeleton).__name__} has none"
            raise InputValueError("bad-option", f"{problem}. Leave it out.")
        with torch.no_grad():
            parts.encoder.compile_for(dict(example_kwargs))
    return compiled_model(skeleton, parts)


def _original(model_or_id: Any, pretrained: dict[str, Any]) -> Any:
    if isinstance(model_or_id, str | os.PathLike):
        return _pretrained(os.fspath(model_or_id), pretrained)
    if not isinstance(model_or_id, PreTrainedModel) or isinstance(model_or_id, CompiledModel):
        found = "one that is compiled" if isinstance(model_or_id, CompiledModel) else f"a {type(model_or_id).__name__}"
        raise InputTypeError("bad-option", f"load takes a hub id, a folder or a transformers model, and got {found}.")
    if pretrained:
        problem = f"{next(iter(pretrained))} would go to from_pretrained, and the model is already loaded"
        raise InputTypeError("bad-option", f"{problem}. Leave it out.")
    return model_or_id


def _compile(model: Any, max_length: int | None, batch_size: int, compiler_args: Flags, *, is_ours: bool) -> Parts:
    encoder = decoder = None
    rank_count = ranks.count_for(model)
    if model.can_generate():
        if max_length is None or max_length < TRIAL_LENGTH:
            problem = f"{type(model).__name__} generates, so it needs a max_length of at least {TRIAL_LENGTH}"
            raise InputValueError("bad-option", f"{problem}. Count the prompt and the new tokens.")
        decoder = compile_decoder(model, max_length, batch_size, rank_count, compiler_args)
    if decoder is None or model.config.is_encoder_decoder:
        part = model.get_encoder() if decoder else model
        own = saving.for_encoding(part if is_ours and not decoder else copy.deepcopy(part))
        encoder = Encoder(own, max_length, batch_size, compiler_args)
        encoder.compile_buckets()
    return Parts(encoder, decoder, model.dtype, max_length, batch_size, compiler_args)


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _pretrained(name: str, options: dict[str, Any]) -> Any:
    """As the class that the checkpoint was saved from."""
    try:
        config = AutoConfig.from_pretrained(name, **options)
        classes = config.architectures or ["no class"]
        if not hasattr(transformers, classes[0]):
            problem = f"the config of {name} names {classes[0]}, and load needs a class of transformers"
            raise UnsupportedError("unsupported-model", f"{problem}. Load the model yourself, and pass that.")
        options = quantised.loading_options(name, config, options)
        return getattr(transformers, classes[0]).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError("unreadable-file", f"transformers cannot load {name}: {error}") from error


def _saved(folder: Path, asked: dict[str, Any]) -> tuple[Any, Parts]:
    skeleton, parts = saving.read(folder)
    saved = {"max_length": parts.max_length, "batch_size": parts.batch_size, "compiler_args": parts.flags}
    for name, value in asked.items():
        if value is not None and value != saved.get(name):
            problem = f"{folder} is already compiled, and not with {name}={value!r}"
            raise InputValueError("bad-option", f"{problem}. Leave that out, or load the original model.")
    return skeleton, parts
