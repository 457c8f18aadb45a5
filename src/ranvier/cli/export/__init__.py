"""`ranvier export`, which takes the options of `optimum-cli export neuron`."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from ranvier import flags
from ranvier.base import files
from ranvier.base.units import counted, size
from ranvier.errors import UsageError, notify, printable
from ranvier.options import AUTO_CAST_TYPES, OPTLEVELS
from ranvier.target import TARGETS

_SIZES = {
    "--batch_size": "prompts or sequences in one call (default: 1)",
    "--sequence_length": "the most tokens, new ones included",
    "--height": "of an image",
    "--width": "of an image",
    "--num_images_per_prompt": "for a pipeline",
    "--audio_sequence_length": "the samples in a recording",
    "--num_beams": "for a model that generates",
}
_NO_EFFECT: dict[str, tuple[bool, str]] = {
    "--atol": (True, "exporting runs nothing"),
    "--disable-validation": (False, "exporting runs nothing"),
    "--dynamic-batch-size": (False, "any batch runs"),
    "--inline-weights-neff": (False, "weights can always be replaced"),
    "--num_channels": (True, "the model's processor decides it"),
    "--compiler_workdir": (True, "use --compiler_args='--dump-ir DIR' to keep each stage"),
}
"""Whether each takes a value, and the reason."""


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(intermixed=True)  # Flags may stand between the model and the folder.
    add = parser.add_argument
    add("places", nargs="+", metavar="[MODEL] FOLDER", help="a hub id or a folder, and where to save the result")
    add("--model", "-m", dest="model_id", metavar="MODEL", help="another way to give MODEL")
    add("--task", default="auto", help="such as feature-extraction or inpaint (default: as the checkpoint was saved)")
    add("--library-name", choices=("transformers", "diffusers"), help="(default: as the model's files show)")
    add("--subfolder", help="where the model lies in its repository")
    add("--cache_dir", metavar="DIR", help="where downloads are kept")
    add("--trust-remote-code", action="store_true", help="run code from the model's repository")
    add("--torch_dtype", choices=("float32", "bfloat16", "float16"), help="the type to load the weights in")
    for flag, meaning in _SIZES.items():
        add(flag, type=_positive, metavar="N", help=meaning)

    add = parser.add_argument_group("LoRA adapters, which are merged into a pipeline").add_argument
    add("--lora_model_ids", nargs="+", default=[], metavar="ID", help="hub ids or paths")
    add("--lora_weight_names", nargs="+", metavar="FILE", help="the file in each")
    add("--lora_adapter_names", nargs="+", metavar="NAME", help="a name for each")
    add("--lora_scales", nargs="+", type=float, metavar="X", help="the strength of each (default: 1)")

    add = parser.add_argument_group("compiler options").add_argument
    add("--instance_type", "--target", choices=TARGETS, help="the chip (default: as for compile)")
    add("--auto_cast", "--auto-cast", choices=("none", "matmul", "matmult", "all"), help="which float32 work to narrow")
    add("--auto_cast_type", "--auto-cast-type", choices=AUTO_CAST_TYPES, help="what to narrow it to")
    add("-O", dest="optlevel", type=int, choices=OPTLEVELS, help="1 compiles quickest")
    add("--disable_neuron_cache", action="store_true", help="neither read nor write the compile cache")
    add("--compiler_args", default="", metavar="FLAGS", help="any of compile's flags, as --compiler_args='--lnc 1'")
    add("--tensor_parallel_size", "--num_cores", type=_positive, default=1, help=argparse.SUPPRESS)
    for flag, (takes_value, _) in _NO_EFFECT.items():
        add(flag, dest=flag, action="store" if takes_value else "store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    model, folder = _places(args)
    if args.tensor_parallel_size > 1:
        raise UsageError("bad-option", "export compiles for one logical core, so --tensor_parallel_size must be 1.")
    for flag, (_, reason) in _NO_EFFECT.items():
        if vars(args)[flag]:
            notify(f"{flag} has no effect here: {reason}.")
    compiler_args = _compiler_args(args)
    flags.parse(compiler_args)  # Before a long download.
    given = {"subfolder": args.subfolder, "cache_dir": args.cache_dir, "trust_remote_code": args.trust_remote_code}
    hub: dict[str, Any] = {name: value for name, value in given.items() if value}

    from ranvier.cli.export import models, pipelines

    is_pipeline = args.library_name == "diffusers" if args.library_name else pipelines.is_pipeline(model, hub)
    compiled = (pipelines if is_pipeline else models).export(model, folder, args, hub, compiler_args)
    for name, package in compiled.packages.items():
        options, program = package.options, package.program
        work = f"{counted(program.kernels, 'kernel')}, peak HBM {size(program.hbm_peak_bytes)}"
        print(printable(f"{name}: {options.target}, lnc {options.lnc}, {work}"))
    library = "diffusers" if is_pipeline else "transformers"
    print(printable(f"Saved. Open it with ranvier.{library}.load({os.fspath(folder)!r})"))
    return 0


def _places(args: argparse.Namespace) -> tuple[str, Path]:
    places = args.places if args.model_id is None else [args.model_id, *args.places]
    if args.model_id is not None and len(places) == 3 and places[1] == "neuron":  # As in optimum-cli's own line.
        del places[1]
    if len(places) != 2:
        raise UsageError("bad-option", "export takes one model and one folder: ranvier export MODEL FOLDER.")
    model, folder = places[0], Path(places[1])
    if os.path.isdir(model) and folder.resolve() in (
        Path(model).resolve(),
        Path(model, args.subfolder or "").resolve(),
    ):
        raise UsageError("bad-option", f"the result would overwrite the model, {model}. Choose another folder.")
    with files.writing(folder):
        os.listdir(next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path)))
    return model, folder


def _compiler_args(args: argparse.Namespace) -> str:
    given = {
        "--target": args.instance_type,
        "--auto-cast": "matmult" if args.auto_cast == "matmul" else args.auto_cast,
        "--auto-cast-type": args.auto_cast_type,
        "--optlevel": args.optlevel,
    }
    words = [f"{flag}={value}" for flag, value in given.items() if value is not None]
    if args.disable_neuron_cache:
        words.append("--no_cache")
    return f"{shlex.join(words)} {args.compiler_args}".strip()
