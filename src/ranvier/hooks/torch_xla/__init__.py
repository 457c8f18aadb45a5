"""Runs the steps of a torch_xla script. This module imports nothing until the script imports torch_xla."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from ranvier.errors import UnsupportedError

TESTED_RELEASE = "2.9"


class _Watch(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch_xla" else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_take_over(module: ModuleType) -> None:
            # torch_xla only records the steps and holds their tensors, whatever device the script asks it for.
            os.environ["PJRT_DEVICE"] = "CPU"
            load(module)
            check_version(module.__version__)
            import_module("ranvier.hooks.torch_xla.steps").take_over()

        vars(spec.loader)["exec_module"] = load_and_take_over
        return spec


def check_version(version: str) -> None:
    if not version.startswith(f"{TESTED_RELEASE}."):
        raise UnsupportedError(
            "missing-extra",
            f"torch_xla {version} is installed, and Ranvier uses private functions that it knows only in "
            f"{TESTED_RELEASE}. In a separate environment, run pip install '.[xla]' in a clone of Ranvier.",
        )


def install() -> None:
    if not any(isinstance(finder, _Watch) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watch())
