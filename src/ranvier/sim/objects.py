"""`nl.NKIObject`, the base of the classes that a kernel may define."""

from dataclasses import MISSING, Field
from enum import Enum
from typing import Any


class NKIObject:
    """With or without `@dataclass`, a subclass is built from its attributes, which default to None."""

    __slots__ = ()

    def __init__(self, **kwargs: Any) -> None:
        for name, value in kwargs.items():
            setattr(self, name, value)

    def __init_subclass__(cls) -> None:
        # `@dataclass` leaves an initialiser alone, and its own would miss the attributes that have no annotation.
        if cls.__init__ in (NKIObject.__init__, _initialise) and not issubclass(cls, Enum):
            cls.__init__ = _initialise  # type: ignore[method-assign]


def _initialise(self: NKIObject, *args: Any, **kwargs: Any) -> None:
    defaults = _attributes(type(self))
    if len(args) > len(defaults):
        raise TypeError(f"{type(self).__name__} has {len(defaults)} attributes, but is given {len(args)}")
    for name, value in (defaults | dict(zip(defaults, args, strict=False)) | kwargs).items():
        object.__setattr__(self, name, value)
    if hasattr(self, "__post_init__"):
        self.__post_init__()


def _attributes(cls: type) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = vars(base)
        defaults |= dict.fromkeys(own.get("__annotations__", ()))
        defaults |= {name: value for name, value in own.items() if name[0] != "_" and not hasattr(value, "__get__")}
    fields: dict[str, Field[Any]] = getattr(cls, "__dataclass_fields__", {})
    return defaults | {
        name: each.default_factory() for name, each in fields.items() if each.default_factory is not MISSING
    }
