"""Gives Ranvier's functions under the vendor's module names.

Where the vendor's module exists, only those names change, and the rest of it stays. Where it does not, a module of just
those names takes its place. This imports no PyTorch itself, so other scripts start quickly.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt

from ranvier import __version__

__all__ = ["install"]

_PLACEMENT = ("set_neuron_cores", "set_multicore", "neuron_cores_context", "multicore_context")
_TRACING = ("trace", "analyze", "bucket_model_trace", "BucketModelConfig", "PartitionerConfig", "dynamic_batch")
_LOADING = ("DataParallel", "replace_weights", "lazy_load", "async_load", "move_trace_to_device")
_INF1 = ("trace", "analyze_model", "DataParallel", "Optimization")

Names = tuple[str, Collection[str]]
"""A module of `ranvier.torch.vendor`, and which of its names to take."""

_REPLACED: Mapping[str, Names] = {
    "torch_neuronx": ("neuronx", (*_TRACING, *_LOADING, *_PLACEMENT)),
    "torch_neuronx.experimental": ("neuronx", _PLACEMENT),
    "torch_neuronx.experimental.placement": ("neuronx", _PLACEMENT),
    "torch_neuronx.xla_impl.data_parallel": ("neuronx", ["DataParallel"]),
    "torch_neuronx.xla_impl.trace": ("neuronx", ["trace"]),
    "torch_neuronx.xla_impl.ops": ("kernels", ["nki_jit"]),
    "neuronxcc.nki.kernels.attention": ("kernels", ["attention_isa_kernel"]),
    "neuronxcc.nki._private_kernels.attention": ("kernels", ["attention_isa_kernel"]),
    "torch_neuron": ("inf1", _INF1),
    "torch_neuron.experimental": ("neuronx", _PLACEMENT),
    "torch.neuron": ("inf1", _INF1),
}
_SUPPLIED: Mapping[str, Names] = {
    "torch_neuronx": ("kernels", ["nki_jit"]),
    "torch_neuronx.utils": ("neuronx", ["get_platform_target"]),
    "torch_neuronx.testing": ("neuronx", ["assert_close"]),
    "neuronxcc.nki.language": ("kernels", ["nc"]),
}
"""Only where the vendor's module is missing: its own does as well."""

_MODULES = {name.rsplit(".", up)[0] for name in (*_REPLACED, *_SUPPLIED) for up in range(name.count(".") + 1)} - {
    "torch"
}
_NEED_A_DEVICE = ("torch_neuronx", "torch_neuron")


def _ours(home: str, name: str) -> Any:
    return getattr(import_module(f"ranvier.torch.vendor.{home}"), name)


class _Overlaid(ModuleType):
    """The names are looked up when used, since `import torch` may import the module before PyTorch itself is whole.

    The module's own code reads its globals, and so goes on seeing the vendor's functions.
    """

    def __getattribute__(self, name: str) -> Any:
        module = super().__getattribute__("__name__")
        home, names = _REPLACED.get(module, ("", ()))
        if name in names:
            return _ours(home, name)
        try:
            return super().__getattribute__(name)
        except AttributeError:
            if f"{module}.{name}" in _MODULES:  # The vendor's packages import these themselves.
                return import_module(f"{module}.{name}")
            raise


def _overlay(module: ModuleType) -> None:
    if type(module) is ModuleType:
        module.__class__ = _Overlaid


class _StandIns(MetaPathFinder, Loader):
    def __init__(self, names: Collection[str]) -> None:
        self.names = names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in self.names else None

    def exec_module(self, module: ModuleType) -> None:
        here = module.__name__
        found = [table[here] for table in (_REPLACED, _SUPPLIED) if here in table]
        given = {name: _ours(home, name) for home, names in found for name in names}
        vars(module).update(given, __all__=list(given), __version__=__version__, __getattr__=_the_rest(here))
        if here == "torch_neuronx":
            _ours("neuronx", "supply_runtime_class")()
        elif here == "torch_neuron":
            _overlay(import_module("torch.neuron"))


def _the_rest(module: str) -> Callable[[str], ModuleType]:
    def look_up(name: str) -> ModuleType:
        if f"{module}.{name}" in _MODULES:
            return import_module(f"{module}.{name}")
        advice = "Kernels written for neuronxcc.nki must move to the package nki." * module.startswith("neuronxcc")
        raise AttributeError(f"Ranvier stands in for {module} here, and has no {name}. {advice}".strip())

    return look_up


def install(*, on_device: bool) -> None:
    """Without a device the vendor's PyTorch packages cannot load, so they are replaced whole."""
    if any(isinstance(finder, _StandIns) for finder in sys.meta_path):
        return
    sys.meta_path.append(_StandIns(_MODULES))
    hidden = set() if on_device else {name for name in _MODULES if name.partition(".")[0] in _NEED_A_DEVICE}
    for name in sorted(_REPLACED.keys() - hidden - {"torch.neuron"}):
        wrapt.register_post_import_hook(_overlay, name)
    sys.meta_path.insert(0, _StandIns(hidden))
    if on_device:
        _after_both("torch", "torch_neuronx", lambda: import_module("ranvier.torch"))  # For `torch.jit.load`.


def _after_both(first: str, second: str, action: Callable[[], object]) -> None:
    """Either module may be imported from inside the other's import."""
    waiting = {first, second}

    def imported(module: ModuleType) -> None:
        waiting.discard(module.__name__)
        if not waiting:
            action()

    for name in (first, second):
        wrapt.register_post_import_hook(imported, name)
