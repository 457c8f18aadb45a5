"""Which of a launch's arguments and results stands behind each tensor of its NEFF.

An input has its parameter's name. An argument that the kernel writes is also an output under that name, and its input
gains a suffix. The other outputs are the results, in order.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from .base import DeviceError, Launch, Neff
from .toolchain import INSTALL

_ALIAS_SUFFIX = ".must_alias_input"


@dataclass(frozen=True)
class Binding:
    inputs: Mapping[str, int]
    aliases: Mapping[str, int]
    """The outputs that are arguments."""
    results: Mapping[int, tuple[str, int]]
    """The name and the bytes of each new result, by its position."""


def bind(launch: Launch, neff: Neff, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> Binding:
    """`inputs` and `outputs` give the bytes of each tensor that the loaded NEFF asks for."""
    places = {name: place for place, name in enumerate(neff.binding["parameters"])}
    sizes = [size * dtype.itemsize for size, dtype in launch.parameters]

    def disagreement(problem: str) -> DeviceError:
        advice = f"{INSTALL} Then run `ranvier build` again."
        return DeviceError("wrong-toolchain", f"the NEFF of {launch.name} does not fit it: {problem}. {advice}")

    def argument(name: str, size: int) -> int:
        place = places.get(name.removesuffix(_ALIAS_SUFFIX))
        if place is None or sizes[place] != size:
            raise disagreement(f"no argument matches its tensor {name}, of {size:,} bytes")
        return place

    names = [name for name in neff.binding.get("outputs") or _numbered(outputs) if name not in places]
    fresh = [place for place, written in enumerate(launch.in_place) if written is None]
    if len(names) != len(fresh) or set(names) != outputs.keys() - places.keys():
        raise disagreement(f"its outputs {list(outputs)} cannot be matched with {len(fresh)} results")
    return Binding(
        inputs={name: argument(name, size) for name, size in inputs.items()},
        aliases={name: argument(name, size) for name, size in outputs.items() if name in places},
        results={place: (name, outputs[name]) for place, name in zip(fresh, names, strict=True)},
    )


def _numbered(names: Mapping[str, int]) -> list[str]:
    """Where the toolchain did not list its outputs, only their numbers show their order."""
    numbers = {name: int(found[1]) for name in names if (found := re.fullmatch(r"output_?(\d+)", name))}
    return sorted(numbers, key=numbers.__getitem__)
