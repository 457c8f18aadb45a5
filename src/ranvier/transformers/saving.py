"""A compiled model as a folder."""

import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

import ranvier.torch
from ranvier.base import files
from ranvier.errors import InputError, UnsupportedError
from ranvier.transformers import ranks
from ranvier.transformers.common import Flags, skeleton_of
from ranvier.transformers.decoder import Decoder, Sizes
from ranvier.transformers.decoding import DECODERS
from ranvier.transformers.encoder import Encoder
from ranvier.transformers.quantised.twins import is_torchaos

MANIFEST = "ranvier.json"
_FORMAT = 1
_DECODER = "ranvier-decoder-{rank}.pt"
_SHAPES = "ranvier-encoder.pt"
_WEIGHTS = "ranvier-encoder.safetensors"


@dataclass(frozen=True, slots=True)
class Parts:
    encoder: Encoder | None
    decoder: Decoder | None
    dtype: torch.dtype
    max_length: int | None
    batch_size: int
    flags: Flags


def for_encoding(model: Any) -> Any:
    """Sets up `model`, which is our own, to return a record of tensors and no cache."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.return_dict = True
            if hasattr(module.config, "use_cache"):
                module.config.use_cache = False
    return model.eval().requires_grad_(False)


def save(model: Any, parts: Parts, folder: files.StrPath) -> None:
    """The files are moved into place only once all are written. Each rank writes all that it needs."""
    with files.writing(folder):
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".ranvier-") as staging:
            _write(model, parts, Path(staging))
            names = sorted(os.listdir(staging), key=lambda name: name == MANIFEST)
            for name in names:
                os.replace(Path(staging, name), Path(folder, name))


def _write(model: Any, parts: Parts, folder: Path) -> None:
    model.config.save_pretrained(folder)
    manifest = {
        "format": _FORMAT,
        "model": _name_of(type(model)),
        "config": _name_of(type(model.config)),
        "attention": model.config._attn_implementation,
        "dtype": str(parts.dtype).removeprefix("torch."),
        "max_length": parts.max_length,
        "batch_size": parts.batch_size,
        "compiler_args": parts.flags,
    }
    if parts.decoder:
        # Its own save_pretrained refuses settings that generate() accepts, such as a temperature without sampling.
        model.generation_config.to_json_file(folder / "generation_config.json")
        parts.decoder.save(folder / _DECODER.format(rank=ranks.join(parts.decoder.sizes.ranks)))
        manifest |= {"decoder": asdict(parts.decoder.sizes), "caches": parts.decoder.kind}
    if parts.encoder:
        tensors = _tensors_in(parts.encoder.model)
        if any(tensor.is_meta for tensor in tensors.values()):
            raise InputError("wrong-weights", "the model is on the meta device, so it has no weights to save.")
        if _is_quantised(tensors):
            problem = "a quantised encoder cannot be saved, since it needs its library to compile new shapes"
            raise UnsupportedError("unsupported-model", f"{problem}. Load it from its checkpoint each time.")
        save_file(_unshared(tensors), folder / _WEIGHTS)
        module, manifest["shapes"] = parts.encoder.joined()
        if module is not None:
            module.save(folder / _SHAPES)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read(folder: Path) -> tuple[Any, Parts]:
    """Gives the model's skeleton, and its parts."""
    try:
        manifest = json.loads(files.read(folder / MANIFEST))
        if manifest["format"] > _FORMAT:
            raise InputError("newer-package", f"{folder} was saved by a later release of Ranvier. Upgrade Ranvier.")
        return _read(folder, manifest)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OSError, SafetensorError) as error:
        problem = f"{folder} is damaged ({type(error).__name__}: {error})"
        raise InputError("damaged-package", f"{problem}. Copy it again, or load the original model.") from error


def _read(folder: Path, manifest: dict[str, Any]) -> tuple[Any, Parts]:
    config_class = _class_named(manifest["config"], transformers.PreTrainedConfig)
    config = config_class.from_json_file(folder / "config.json")
    config._attn_implementation = manifest["attention"]
    kind = _class_named(manifest["model"], PreTrainedModel)
    skeleton = skeleton_of(kind, config)
    skeleton.name_or_path = skeleton.config.name_or_path = str(folder)
    settings = manifest["max_length"], manifest["batch_size"], manifest["compiler_args"]
    encoder = decoder = None
    if "decoder" in manifest:
        skeleton.generation_config = GenerationConfig.from_pretrained(folder)
        sizes = Sizes(**manifest["decoder"])
        steps = ranvier.torch.load(folder / _DECODER.format(rank=ranks.join(sizes.ranks)))
        decoder = DECODERS[manifest["caches"]](steps, sizes)
    if "shapes" in manifest:
        model = skeleton_of(kind, config)
        model = model.get_encoder() if decoder else model
        saved = load_file(folder / _WEIGHTS)
        for name, old in _tensors_in(model).items():
            path, _, attribute = name.rpartition(".")
            tensor = nn.Parameter(saved[name], requires_grad=False) if isinstance(old, nn.Parameter) else saved[name]
            setattr(model.get_submodule(path), attribute, tensor)
        encoder = Encoder(for_encoding(model), *settings)
        if manifest["shapes"]:
            encoder.restore(ranvier.torch.load(folder / _SHAPES), manifest["shapes"])
    return skeleton, Parts(encoder, decoder, getattr(torch, manifest["dtype"]), *settings)


def _tensors_in(model: nn.Module) -> dict[str, Tensor]:
    """Also those outside the state dict."""
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, Tensor)
    }


def _is_quantised(tensors: dict[str, Tensor]) -> bool:
    is_narrow = any(map(is_torchaos, tensors.values()))
    return is_narrow or any(name.endswith(("_codes", ".weight_scale")) for name in tensors)


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A safetensors file takes no two tensors from one storage."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    kept = set(owners.values())
    return {name: (tensor if name in kept else tensor.clone()).contiguous() for name, tensor in tensors.items()}


def _name_of(kind: type) -> list[str]:
    is_public = kind.__module__.startswith("transformers.models.") and hasattr(transformers, kind.__name__)
    return ["transformers" if is_public else kind.__module__, kind.__name__]


def _class_named(name: list[str], base: type) -> Any:
    """A folder does not get to choose what is imported."""
    kind = getattr(sys.modules.get(name[0]), name[1], None)
    if not isinstance(kind, type) or not issubclass(kind, base):
        problem = f"the model needs the class {'.'.join(name)}"
        raise InputError("unsupported-model", f"{problem}. Import its module first, or upgrade transformers.")
    return kind
