"""What `load` returns: an instance of the pipeline's own class, whose networks run on the device."""

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import nn

from ranvier.base import files
from ranvier.diffusers import networks, parts, saving
from ranvier.diffusers.parts import Part, Run
from ranvier.diffusers.profile import PipelineProfile, profile_of
from ranvier.errors import Error, InputError
from ranvier.options import Settings
from ranvier.runtime.package import Package

_PICTURES = ("image", "mask_image", "control_image")
"""What diffusers calls the pictures that a pipeline starts from."""


@dataclass(slots=True)
class State:
    settings: Settings
    defaults: dict[str, Any]
    """For each call that does not give them."""
    calls: Counter[tuple[Part, str]] = field(default_factory=Counter)
    """How often the last call ran each program."""


class CompiledPipeline:
    """Stands before the pipeline's own class, which brings all the rest."""

    _ranvier: State
    components: dict[str, Any]

    @property
    def packages(self) -> dict[str, Package]:
        """What the last call ran, by part. Before any call, what `load` compiled."""
        return {name: package for name, (package, _) in self._work().items()}

    def profile(self) -> PipelineProfile:
        """Models the device's time for the last call. Before any, for the call that `load` compiled for."""
        return profile_of(self._work())

    def _work(self) -> dict[str, tuple[Package, int]]:
        work, seen = {}, Counter[str]()
        for (part, key), count in self._ranvier.calls.items():
            if key in part.programs:
                seen[part.name] += 1
                name = part.name if seen[part.name] == 1 else f"{part.name} {seen[part.name]}"
                work[name] = part.programs[key].traced.package, count
        return work

    @property
    def device(self) -> torch.device:
        """Where the inputs and outputs are, and where the scheduler works."""
        return torch.device("cpu")

    def save_pretrained(self, save_directory: files.StrPath, **options: Any) -> None:
        """Writes an ordinary diffusers folder, with any adapters merged, and the compiled parts beside it."""
        ordinary: Any = copy.copy(self)
        ordinary.__class__ = own_class(self)
        vars(ordinary).update({name: networks.plain(x) for name, x in networks_of(self).items()})
        state = self._ranvier
        saved = saving.Saved(state.settings.options, state.defaults, all_parts(self), state.calls)
        saving.save(ordinary, saved, save_directory, options)


def own_class(pipeline: Any) -> Any:
    return next(kind for kind in type(pipeline).__mro__ if not issubclass(kind, CompiledPipeline))


def networks_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: x for name, x in pipeline.components.items() if isinstance(x, nn.Module)}


def all_parts(pipeline: Any) -> list[Part]:
    return [part for network in networks_of(pipeline).values() for part in parts.parts_in(network)]


def take_over(pipeline: Any, state: State) -> None:
    """`pipeline` and its networks must be our own."""
    for name, network in networks_of(pipeline).items():
        if not parts.part_of(network):
            parts.attach(name, network.eval(), state.settings)
    pipeline.__class__ = _compiled_class(own_class(pipeline))
    vars(pipeline)["_ranvier"] = state


@functools.cache
def _compiled_class(own: Any) -> type:
    signature = inspect.signature(own.__call__)

    @functools.wraps(own.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "_ranvier" not in vars(self):  # As after `type(compiled)(**components)`.
            raise InputError("not-traced", "this pipeline was not made by ranvier.diffusers.load. Pass it to that.")
        given = signature.bind_partial(self, *args, **kwargs).arguments
        defaults = {name: value for name, value in self._ranvier.defaults.items() if name not in given}
        return _run(self, Run(), args, defaults | kwargs)

    # diffusers finds a pipeline's relatives by the name of its class.
    return type(own.__name__, (CompiledPipeline, own), {"__call__": call, "__module__": own.__module__})


def _run(pipeline: Any, run: Run, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    for name, network in networks_of(pipeline).items():
        if not parts.part_of(network):  # The user has put it there since.
            setattr(pipeline, name, own := copy.deepcopy(network).eval())
            parts.attach(name, own, pipeline._ranvier.settings)
    with parts.running(run):
        result = own_class(pipeline).__call__(pipeline, *args, **kwargs)
    pipeline._ranvier.calls = run.calls
    return result


def rehearse(pipeline: Any, size: tuple[int | None, int | None], batch_size: int, given: Mapping[str, Any]) -> None:
    """Calls the pipeline with parts that compile and do not run, so that its own code says what is needed."""
    takes = inspect.signature(own_class(pipeline).__call__).parameters
    example: dict[str, Any] = dict(pipeline._ranvier.defaults)
    if "prompt" in takes and "prompt_embeds" not in given:
        example["prompt"] = [""] * batch_size
    elif "batch_size" in takes:
        example["batch_size"] = batch_size
    for name in _PICTURES:
        if name in takes and name not in given:
            height, width = size
            if height is None or width is None:
                problem = f"{type(pipeline).__name__} starts from a picture, whose size load must know"
                raise InputError("bad-option", f"{problem}. Give height and width.")
            example[name] = [Image.new("RGB", (width, height))] * batch_size
    quiet = copy.copy(pipeline)
    quiet.set_progress_bar_config(disable=True)
    try:
        with torch.random.fork_rng(devices=[]):
            _run(quiet, Run(is_rehearsal=True), (), example | dict(given))
    except (Error, MemoryError, OSError):
        raise
    except Exception as error:
        problem = f"{type(pipeline).__name__} refused a trial call: {type(error).__name__}: {error}"
        advice = "Check height and width, and give any other arguments that it needs as example_kwargs."
        raise InputError("wrong-inputs", f"{problem}\n{advice}") from error
