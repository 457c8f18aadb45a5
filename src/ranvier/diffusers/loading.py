"""`load`: from a hub id, a folder or a pipeline to a compiled pipeline."""

import copy
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from ranvier import flags
from ranvier.base import files
from ranvier.diffusers import parts, saving
from ranvier.diffusers.pipeline import State, all_parts, networks_of, own_class, rehearse, take_over
from ranvier.errors import InputError
from ranvier.options import Options, Settings
from ranvier.torch.errors import InputTypeError, InputValueError


def load(
    pipeline_or_id: DiffusionPipeline | files.StrPath,
    *,
    height: int | None = None,
    width: int | None = None,
    batch_size: int | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    compiler_args: str | Sequence[str] | None = None,
    **pretrained: Any,
) -> Any:
    """Gives a `CompiledPipeline`, which is also an instance of the pipeline's own class. The original stays as it is.

    It compiles for a call with `batch_size` prompts, by default 1, and with `example_kwargs`. `height` and `width`
    become the pipeline's defaults. Other keywords go to `from_pretrained`.
    """
    request = Request(height, width, batch_size, example_kwargs or {}, compiler_args)
    settings = request.settings()
    if not isinstance(pipeline_or_id, str | os.PathLike):
        return compile_in_place(_own_copy(pipeline_or_id, pretrained), request, settings)
    name = os.fspath(pipeline_or_id)
    if not Path(name, saving.MANIFEST).is_file():
        return compile_in_place(_pretrained(name, pretrained), request, settings)
    manifest = saving.Manifest.read(Path(name))
    settings = _as_compiled(settings, manifest.options, compiler_args, name)
    if "dtype" not in pretrained and "torch_dtype" not in pretrained:
        pretrained["dtype"] = {part: getattr(torch, dtype) for part, dtype in manifest.dtypes.items()}
    return compile_in_place(_pretrained(name, pretrained), request, settings, manifest)


@dataclass(frozen=True, slots=True)
class Request:
    height: int | None
    width: int | None
    batch_size: int | None
    example_kwargs: Mapping[str, Any]
    compiler_args: str | Sequence[str] | None

    def __post_init__(self) -> None:
        for name in "height", "width", "batch_size":
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < 1):
                raise InputValueError("bad-option", f"{name} must be a positive integer, and is {value!r}.")

    def settings(self) -> Settings:
        """diffusers itself computes rotary embeddings in float32 on a device that has no float64."""
        settings = flags.parse(self.compiler_args)
        return replace(settings, options=replace(settings.options, narrow_float64=True))


def compile_in_place(pipeline: Any, request: Request, settings: Settings, saved: saving.Manifest | None = None) -> Any:
    """Nobody else may hold `pipeline`, or those of its networks that are not yet compiled."""
    for part in all_parts(pipeline):
        settings = _as_compiled(settings, part.settings.options, request.compiler_args, part.name)
    takes = inspect.signature(own_class(pipeline).__call__).parameters
    sizes = {name: size for name in ("height", "width") if (size := getattr(request, name))}
    defaults = (saved.defaults if saved else {}) | {name: size for name, size in sizes.items() if name in takes}
    take_over(pipeline, state := State(settings, defaults))
    if saved:
        state.calls = saved.restore(all_parts(pipeline))
    if not saved or sizes or request.batch_size or request.example_kwargs:
        sizes = defaults | sizes
        rehearse(pipeline, (sizes.get("height"), sizes.get("width")), request.batch_size or 1, request.example_kwargs)
    return pipeline


def _as_compiled(settings: Settings, options: Options, compiler_args: object, what: str) -> Settings:
    if compiler_args and settings.options != options:
        problem = f"{what} is already compiled, with other flags than {compiler_args!r}"
        raise InputValueError("bad-option", f"{problem}. Leave them out, or load the original pipeline.")
    return replace(settings, options=options)


def _pretrained(name: str, options: dict[str, Any]) -> Any:
    try:
        return DiffusionPipeline.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError("unreadable-file", f"diffusers cannot load {name}: {error}") from error


def _own_copy(original: Any, pretrained: Mapping[str, Any]) -> Any:
    """Networks that are compiled already are shared, as `from_pipe` means them to be."""
    if not isinstance(original, DiffusionPipeline):
        problem = f"load takes a hub id, a folder or a diffusers pipeline, and got a {type(original).__name__}"
        raise InputTypeError("bad-option", f"{problem}.")
    if pretrained:
        problem = f"{next(iter(pretrained))} would go to from_pretrained, and the pipeline is already loaded"
        raise InputTypeError("bad-option", f"{problem}. Leave it out, or put it in example_kwargs.")
    shared: list[object] = [network for network in networks_of(original).values() if parts.part_of(network)]
    shared.append(vars(original).get("_ranvier"))
    return copy.deepcopy(original, {id(each): each for each in shared})
