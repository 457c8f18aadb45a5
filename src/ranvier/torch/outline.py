"""What a traced module remembers of its model, for code such as `generate()` that reads a model's settings."""

import inspect
from typing import Any

from torch import nn

_PLAIN = (type(None), bool, int, float, str)


class Outline:
    """A module's numbers, flags and names, and the outlines of its children. It holds no tensor and no code."""

    def __init__(self, module: nn.Module, made: dict[int, "Outline"] | None = None) -> None:
        made = {} if made is None else made
        made[id(module)] = self
        found: dict[str, Any] = {}
        for holder in *reversed(inspect.getmro(type(module))), module:
            found |= vars(holder)
        vars(self).update({name: x for name, x in found.items() if not name.startswith("_") and _is_plain(x)})
        for name, child in module._modules.items():
            if child is not None:
                vars(self)[name] = made.get(id(child)) or Outline(child, made)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)
