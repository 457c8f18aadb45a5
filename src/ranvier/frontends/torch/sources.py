"""Finds the line of the user's code, and the layer, behind an op or an exception."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import FrameType
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx, nn
from torch.utils import checkpoint

import ranvier
from ranvier.base.location import Source

_PACKAGES = [os.path.join(package.__path__[0], "") for package in (torch, sympy, ranvier)]
_LIBRARIES = (*_PACKAGES, "<eval_with_key>", "<frozen", "<string>")
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_LAYER_CALL = nn.Module._call_impl.__code__
_RECOMPUTING = ("recompute_fn", "backward")
"""The functions in which activation checkpointing runs a part of the model again."""
_NODE_CALL = fx.Interpreter.run_node.__code__

Place = tuple[str, int]


@lru_cache(maxsize=1024)
def _is_users_file(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or (file.startswith(_STANDARD) and "-packages" not in file))


def _first_of_user(places: Iterable[Place]) -> Place:
    return next((place for place in places if _is_users_file(place[0])), ("", 0))


def op_name(target: Any) -> str:
    """`aten::linear` for every overload of that op."""
    return str(target._schema.name if hasattr(target, "_schema") else getattr(target, "__name__", target))


def is_users_frame(frame: FrameType) -> bool:
    return _is_users_file(frame.f_code.co_filename)


def user_frame() -> FrameType | None:
    """The innermost that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users_frame(frame):
        frame = frame.f_back
    return frame


def user_place() -> Place:
    frame = user_frame()
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def credit(paths: Mapping[int, str]) -> dict[str, Any]:
    """A node's notes on what is running. `paths` has each layer's path, by its id."""
    layers, again = [], False
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is _NODE_CALL and "stack_trace" in (notes := frame.f_locals["n"].meta):
            source = source_from("", notes)  # A graph that was traced before is being run.
            return {"place": (source.file, source.line), "nn_module_stack": {0: (source.module, "")}}
        if frame.f_code is _LAYER_CALL and id(layer := frame.f_locals["self"]) in paths:
            layers.append((paths[id(layer)], type(layer).__name__))
        again = again or (frame.f_code.co_filename == checkpoint.__file__ and frame.f_code.co_name in _RECOMPUTING)
        frame = frame.f_back
    return {"place": user_place(), "nn_module_stack": dict(enumerate(reversed(layers))), "again": again}


def source_from(name: str, notes: Mapping[str, Any]) -> Source:
    """`notes` are the recorder's, or those that export or Dynamo keep on a node."""
    paths = [path for path, _ in notes.get("nn_module_stack", {}).values()]
    if "place" in notes:
        return Source(name, paths[-1] if paths else "", *notes["place"])
    frames = _FRAME.findall(notes.get("stack_trace") or "")
    # Dynamo spells a path as Python, such as L['self']._modules['layers'][0].
    path = re.sub(r"\['?(\w+)'?\]", r".\1", re.sub(r"^[LG]\['\w+'\]|\._modules", "", paths[-1])) if paths else ""
    return Source(name, path.lstrip("."), *_first_of_user((file, int(line)) for file, line in reversed(frames)))


def source_of(node: fx.Node, root: str = "") -> Source:
    return source_from(op_name(node.target), node.meta)


def place_of(error: BaseException) -> Place:
    """The user's innermost line when `error` was raised."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return _first_of_user((frame.f_code.co_filename, line) for frame, line in frames)
