"""Exports a diffusers pipeline."""

import argparse
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ranvier.cli.export.common import loading, refuse_options
from ranvier.errors import UsageError, require_extra

_CLASSES = {
    **dict.fromkeys(("auto", "stable-diffusion", "stable-diffusion-xl"), "DiffusionPipeline"),
    "text-to-image": "AutoPipelineForText2Image",
    "image-to-image": "AutoPipelineForImage2Image",
    **dict.fromkeys(("inpaint", "inpainting"), "AutoPipelineForInpainting"),
}


def is_pipeline(name: str, hub: Mapping[str, Any]) -> bool:
    require_extra("transformers", "ranvier export")
    from transformers.utils.hub import cached_file

    place = {key: hub[key] for key in ("subfolder", "cache_dir") if key in hub}
    try:
        return cached_file(name, "model_index.json", **place) is not None
    except (OSError, ValueError):  # If the model itself is missing, loading it says so.
        return False


def export(name: str, folder: Path, args: argparse.Namespace, hub: Mapping[str, Any], compiler_args: str) -> Any:
    require_extra("diffusers", f"exporting {name}")
    import diffusers
    import torch

    from ranvier.diffusers.loading import Request, compile_in_place

    refuse_options(args, "a diffusers pipeline", "audio_sequence_length", "num_beams", "subfolder")
    if args.task not in _CLASSES:
        raise UsageError("bad-option", f"--task for a pipeline must be {', '.join(_CLASSES)}, not {args.task!r}.")
    adapters = _adapters(args)
    dtype = {"dtype": getattr(torch, args.torch_dtype)} if args.torch_dtype else {}
    with loading(name):
        pipeline = getattr(diffusers, _CLASSES[args.task]).from_pretrained(name, **hub, **dtype)
    for source, file, adapter, _ in adapters:
        with loading(source):
            pipeline.load_lora_weights(source, weight_name=file, adapter_name=adapter, cache_dir=args.cache_dir)
    if adapters:
        pipeline.set_adapters([adapter for _, _, adapter, _ in adapters], [scale for *_, scale in adapters])
    example = {"num_images_per_prompt": args.num_images_per_prompt} if args.num_images_per_prompt else {}
    if args.sequence_length:
        if "max_sequence_length" not in inspect.signature(pipeline.__call__).parameters:
            refuse_options(args, f"{type(pipeline).__name__}, whose tokenizer sets the length", "sequence_length")
        example["max_sequence_length"] = args.sequence_length
    request = Request(args.height, args.width, args.batch_size, example, compiler_args)
    compiled = compile_in_place(pipeline, request, request.settings())  # `load` would copy the weights.
    compiled.save_pretrained(folder)
    return compiled


def _adapters(args: argparse.Namespace) -> list[tuple[str, str | None, str, float]]:
    count = len(args.lora_model_ids)
    defaults: dict[str, list[Any]] = {
        "lora_weight_names": [None] * count,
        "lora_adapter_names": [f"adapter_{index}" for index in range(count)],
        "lora_scales": [1.0] * count,
    }
    columns = {name: vars(args)[name] or default for name, default in defaults.items()}
    for name, column in columns.items():
        if len(column) != count:
            raise UsageError("bad-option", f"--{name} has {len(column)} items, and --lora_model_ids has {count}.")
    return list(zip(args.lora_model_ids, *columns.values(), strict=True))
