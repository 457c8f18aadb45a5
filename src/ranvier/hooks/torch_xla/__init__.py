"""Runs the steps of a torch_xla script. This module imports nothing until the script imports torch_xla."""

import functools
import os
from importlib import import_module
from types import ModuleType

import wrapt

from ranvier.errors import UnsupportedError

TESTED_RELEASE = "2.9"


def _take_over(module: ModuleType) -> None:
    check_version(module.__version__)
    # torch_xla only records the steps and holds their tensors, whatever device the script asks it for.
    os.environ["PJRT_DEVICE"] = "CPU"
    import_module("ranvier.hooks.torch_xla.steps").take_over()


def check_version(version: str) -> None:
    if not version.startswith(f"{TESTED_RELEASE}."):
        raise UnsupportedError(
            "missing-extra",
            f"torch_xla {version} is installed, and Ranvier uses private functions that it knows only in "
            f"{TESTED_RELEASE}. In a separate environment, run pip install '.[xla]' in a clone of Ranvier.",
        )


@functools.cache
def install() -> None:
    os.environ["PJRT_DEVICE"] = "CPU"  # Or its import would look for a device, and announce what it chose.
    wrapt.register_post_import_hook(_take_over, "torch_xla")
