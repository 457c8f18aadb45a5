"""Exports a transformers model, with its tokenizer or processor."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ranvier.base import files
from ranvier.cli.export.common import loading, refuse_options
from ranvier.errors import UnsupportedError, UsageError, notify, require_extra

_CLASSES = {
    "feature-extraction": "AutoModel",
    "sentence-similarity": "AutoModel",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "image-classification": "AutoModelForImageClassification",
    "object-detection": "AutoModelForObjectDetection",
    "semantic-segmentation": "AutoModelForSemanticSegmentation",
    "audio-classification": "AutoModelForAudioClassification",
}
_SOUNDS = ("input_values", "input_features")
_USUAL_SIDE = 224


def export(name: str, folder: Path, args: argparse.Namespace, hub: Mapping[str, Any], compiler_args: str) -> Any:
    require_extra("transformers", f"exporting {name}")
    import transformers

    import ranvier.transformers

    lora = [option for option in vars(args) if option.startswith("lora_")]
    refuse_options(args, "a transformers model", "num_images_per_prompt", *lora)
    model = _model(name, args, hub)
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, **hub)
    except (OSError, ValueError):
        processor = None
        notify(f"{name} has no tokenizer or processor that transformers can load, so none is saved.")
    if (model.can_generate() or model.main_input_name == "input_ids") and not args.sequence_length:
        raise UsageError("bad-option", f"{type(model).__name__} works on tokens. Give the most as --sequence_length.")
    compiled = ranvier.transformers.load(
        model,
        max_length=args.sequence_length,
        batch_size=(args.batch_size or 1) * (args.num_beams or 1),
        example_kwargs=_example(model, processor, args),
        compiler_args=compiler_args or None,
    )
    compiled.save_pretrained(folder)
    if processor is not None:
        with files.writing(folder):
            processor.save_pretrained(folder)
    if not compiled.packages:
        notify(f"the shapes of {type(model).__name__}'s inputs are not known yet, so it compiles at its first call.")
    return compiled


def _model(name: str, args: argparse.Namespace, hub: Mapping[str, Any]) -> Any:
    import transformers

    with loading(name):
        saved_as = (transformers.AutoConfig.from_pretrained(name, **hub).architectures or ["no class"])[0]
    if args.task in _CLASSES:
        kind = _CLASSES[args.task]
    elif args.task in (
        "auto",
        "automatic-speech-recognition",
    ):  # Several kinds of model recognise speech.
        kind = saved_as
    else:
        raise UsageError("bad-option", f"--task must be auto, or one of {', '.join(_CLASSES)}, not {args.task!r}.")
    if not hasattr(transformers, kind):
        raise UnsupportedError("unsupported-model", f"the config of {name} names {kind}. Say what it is with --task.")
    with loading(name):
        return getattr(transformers, kind).from_pretrained(name, dtype=args.torch_dtype or "auto", **hub)


def _example(model: Any, processor: Any, args: argparse.Namespace) -> dict[str, Any] | None:
    """What the model's own processor makes of a blank picture, or of silence."""
    import numpy as np

    is_visual, is_aural = model.main_input_name == "pixel_values", model.main_input_name in _SOUNDS
    unusable = [*(() if is_visual else ("height", "width")), *(() if is_aural else ("audio_sequence_length",))]
    refuse_options(args, f"{type(model).__name__}, which takes {model.main_input_name}", *unusable)
    if processor is None or not (is_visual or is_aural):
        return None
    if is_visual:
        picture = np.zeros(
            (args.height or args.width or _USUAL_SIDE, args.width or args.height or _USUAL_SIDE, 3), "uint8"
        )
        inputs = getattr(processor, "image_processor", processor)(picture, return_tensors="pt")
    else:
        extractor = getattr(processor, "feature_extractor", processor)
        silence = np.zeros(args.audio_sequence_length or extractor.sampling_rate, "float32")
        inputs = extractor(silence, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    return dict(inputs.to(model.dtype))
