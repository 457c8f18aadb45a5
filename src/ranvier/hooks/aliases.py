"""Makes the vendor's module names import Ranvier's. This imports no PyTorch itself, so other scripts start quickly."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

__all__ = ["install"]

_NEURONX, _INF1 = "ranvier.torch.vendor.neuronx", "ranvier.torch.vendor.inf1"
_HOMES = {
    "torch_neuronx": _NEURONX,
    "torch_neuronx.experimental": _NEURONX,
    "torch_neuronx.experimental.placement": _NEURONX,
    "torch_neuron": _INF1,
    "torch_neuron.experimental": _NEURONX,
    "torch.neuron": _INF1,
}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(_HOMES[module.__name__])
        vars(module).update({name: getattr(home, name) for name in home.__all__})
        # The vendor's packages make these reachable as attributes, without an import of their own.
        if module.__name__ == "torch_neuron":
            import_module("torch_neuron.experimental")
            import_module("torch.neuron")
        elif module.__name__ == "torch_neuronx":
            import_module("torch_neuronx.experimental.placement")


def install() -> None:
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
