"""The structure of a model's result, as plain data that can be saved."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from ranvier.errors import UnsupportedError

Layout = dict[str, Any]
"""`kind` is tensor (with `index`), value (with `value`), or tuple, list or dict (with `items`).

A dict also has `keys`. A named tuple, a dataclass or a subclass of dict also has `module` and `name`, and `type` until
it is saved. So has an object, which is a dict of its attributes. Those that hold no tensor are apart, in `settings`.
"""

_VALUES = (type(None), bool, int, float, str)
_CACHES = ("Cache", "CacheLayerMixin")


def describe(value: Any, tensors: list[torch.Tensor], path: str = "output") -> Layout:
    """Appends the tensors in `value` to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"kind": "tensor", "index": len(tensors) - 1}
    if isinstance(value, _VALUES):
        return {"kind": "value", "value": value}
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        problem = f"{path} is a Python number that depends on a tensor's values. Return the tensor, without .item()."
        raise UnsupportedError("unsupported-output", problem)
    kind = type(value)
    named = {"module": kind.__module__, "name": kind.__qualname__, "type": kind}
    if isinstance(value, tuple | list):
        items = [describe(item, tensors, f"{path}[{index}]") for index, item in enumerate(value)]
        has_fields = hasattr(kind, "_fields") or hasattr(kind, "n_fields")
        return {"kind": "tuple" if isinstance(value, tuple) else "list", "items": items} | (named if has_fields else {})
    is_record = dataclasses.is_dataclass(value)
    if isinstance(value, Mapping) or is_record:
        fields = (
            value if isinstance(value, Mapping) else {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        )
        items = [describe(item, tensors, f"{path}[{key!r}]") for key, item in fields.items()]
        keeps_class = is_record or kind.__name__ == "OrderedDict"
        return {"kind": "dict", "keys": list(fields), "items": items} | (named if keeps_class else {})
    advice = "Wrap the model so that it returns tensors, in tuples, lists, dicts or dataclasses."
    if any(base.__name__ in _CACHES and base.__module__.startswith("transformers.") for base in kind.__mro__):
        if not getattr(value, "is_compileable", False):
            return _describe_cache(value, tensors, path) | named
        advice = "A copy would not follow later calls. Keep it in the module, whose tensors stay on the device."
    raise UnsupportedError("unsupported-output", f"{path} is a {kind.__name__}, which cannot be returned. {advice}")


def _describe_cache(cache: Any, tensors: list[torch.Tensor], path: str) -> Layout:
    layout: Layout = {"kind": "dict", "keys": [], "items": [], "settings": {}}
    for name, value in vars(cache).items():
        if isinstance(value, type):
            layout["settings"][name] = {"module": value.__module__, "name": value.__qualname__, "type": value}
        elif isinstance(value, (*_VALUES, torch.dtype, torch.device)):
            layout["settings"][name] = {"value": value}
        else:
            layout["keys"].append(name)
            layout["items"].append(describe(value, tensors, f"{path}.{name}"))
    return layout


def rebuild(layout: Layout, tensors: Sequence[torch.Tensor]) -> Any:
    if layout["kind"] == "tensor":
        return tensors[layout["index"]]
    if layout["kind"] == "value":
        return layout["value"]
    items = [rebuild(item, tensors) for item in layout["items"]]
    kind: Any = layout.get("type")
    if layout["kind"] == "dict":
        fields = dict(zip(layout["keys"], items, strict=True))
        if kind and "settings" in layout:
            settings = {name: each.get("type", each.get("value")) for name, each in layout["settings"].items()}
            vars(made := object.__new__(kind)).update(settings | fields)
            return made
        return kind(**fields) if hasattr(kind, "__dataclass_fields__") else (kind or dict)(fields)
    if kind is None:
        return tuple(items) if layout["kind"] == "tuple" else items
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def without_classes(layout: Layout) -> Layout:
    plain = {key: value for key, value in layout.items() if key != "type"}
    if "settings" in layout:
        plain["settings"] = {name: without_classes(each) for name, each in layout["settings"].items()}
    return plain | {"items": list(map(without_classes, layout["items"]))} if "items" in layout else plain


def with_classes(layout: Layout, missing: list[str]) -> Layout:
    """Imports the classes that `layout` names. Those that cannot be found are appended to `missing`."""
    restored = dict(layout)
    if "items" in layout:
        restored["items"] = [with_classes(item, missing) for item in layout["items"]]
    if "settings" in layout:
        restored["settings"] = {name: with_classes(each, missing) for name, each in layout["settings"].items()}
    if "name" in layout:
        try:
            restored["type"] = operator.attrgetter(layout["name"])(import_module(layout["module"]))
        except (ImportError, AttributeError):
            missing.append(f"{layout['module']}.{layout['name']}")
    return restored
