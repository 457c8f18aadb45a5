"""Finds the line of the user's code behind an op or an exception."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

import ranvier
from ranvier.base.location import Source

_PACKAGES = [os.path.join(package.__path__[0], "") for package in (torch, ranvier)]
_LIBRARIES = (*_PACKAGES, contextlib.__file__, "<eval_with_key>", "<frozen", "<string>")
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)

Place = tuple[str, int]


def _first_of_user(places: Iterable[Place]) -> Place:
    return next((place for place in places if not place[0].startswith(_LIBRARIES)), ("", 0))


def op_name(target: Any) -> str:
    """`aten::linear` for every overload of that op."""
    return str(target._schema.name if hasattr(target, "_schema") else getattr(target, "__name__", target))


def source_of(node: fx.Node, root: str = "") -> Source:
    """`root` is the path of the user's model in the traced module."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = _first_of_user((file, int(line)) for file, line in reversed(frames))
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # Dynamo spells a path as Python, such as L['self']._modules['layers'][0].
    path = re.sub(r"\['?(\w+)'?\]", r".\1", re.sub(r"^[LG]\['\w+'\]|\._modules", "", paths[-1])) if paths else ""
    module = path.removeprefix(root).lstrip(".")
    return Source(op_name(node.target), module, file, line)


def place_of(error: BaseException) -> Place:
    """The user's innermost line when `error` was raised. Dynamo records the stack that it was interpreting."""
    frames = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    return _first_of_user((frame.filename, frame.lineno or 0) for frame in reversed(frames))


class RecordLines(TorchFunctionMode):
    """Credits each traced op to the user's innermost line. On its own, export sees only functions named `forward`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        frames = traceback.walk_stack(sys._getframe())
        file, line = _first_of_user((frame.f_code.co_filename, line) for frame, line in frames)
        with fx.traceback.preserve_node_meta():
            fx.traceback.set_stack_trace([f'File "{file}", line {line}, in forward\n    \n'])
            return func(*args, **(kwargs or {}))
