"""A random PyTorch program, as text that can be read, stored and run again."""

from dataclasses import dataclass, replace
from textwrap import indent

import torch
from torch import nn
from torch._higher_order_ops.scan import scan

CALLS = 3

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
TYPES = FLOATS | INTEGERS | {"BOOL": torch.bool}


def data(seed, shape, dtype, odd=0.0):
    """Small whole numbers, or halves. A share `odd` of a float tensor is Inf or NaN."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-6, 7, shape, generator=generator)
    if not dtype.is_floating_point:
        return values > 0 if dtype is torch.bool else (values if dtype.is_signed else values.abs()).to(dtype)
    special = torch.tensor([torch.inf, -torch.inf, torch.nan])[torch.randint(3, shape, generator=generator)]
    return torch.where(torch.rand(shape, generator=generator) < odd, special, values / 2).to(dtype)


@dataclass(frozen=True)
class Program:
    held: tuple[str, ...]
    """The statements of `__init__`."""
    inputs: tuple[str, ...]
    """An expression of `call` for each argument."""
    body: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    @property
    def text(self):
        arguments = ", ".join(f"x{index}" for index in range(len(self.inputs)))
        return "\n".join(
            [
                "class Model(nn.Module):",
                "    def __init__(self):",
                indent("\n".join(["super().__init__()", *self.held]), " " * 8),
                f"\n    def forward(self, {arguments}):",
                indent("\n".join([*self.body, f"return [{', '.join(self.results)}]"]), " " * 8),
                "\n\ndef inputs(call):",
                f"    return [{', '.join(self.inputs)}]\n",
            ]
        )

    def smaller(self):
        """Each program that has one result or statement fewer. Not all of them run."""
        for field in "results", "body", "held":
            items = getattr(self, field)
            for index in reversed(range(len(items))):
                yield replace(self, **{field: items[:index] + items[index + 1 :]})


def _while_loop(holds, step, initial):
    carried = initial
    while holds(*carried):
        carried = step(*carried)
    # The real op requires each step to keep the strides.
    like = [x if x.permute(x.dim_order()).is_contiguous() else x.contiguous() for x in initial]
    return [torch.empty_like(x).copy_(y) for x, y in zip(like, carried, strict=True)]


def _scan(combine, total, rows):
    results = []
    for row in rows:
        total, result = combine(total, row)
        results.append(result)
    return total, torch.stack(results)


_PLAIN = {"cond": lambda test, then, other, x: (then if test else other)(*x), "while_loop": _while_loop, "scan": _scan}
"""In eager PyTorch these ops start Dynamo at each use, so the reference has them in plain Python."""


def names(*, wide, is_traced):
    """What a program's text may use. If `wide`, every float type is float64."""
    control = {"cond": torch.cond, "while_loop": torch.while_loop, "scan": scan} if is_traced else _PLAIN
    types = TYPES | (dict.fromkeys(FLOATS, torch.float64) if wide else {})
    helpers = {"data": data, "inf": torch.inf, "nan": torch.nan, **control}
    return {"torch": torch, "nn": nn, "F": nn.functional, **helpers, **types}


def load(text, *, wide=False, is_traced=False):
    """A fresh model, and the function that makes each call's arguments."""
    scope = names(wide=wide, is_traced=is_traced)
    exec(compile(text, "program.py", "exec"), scope)
    return scope["Model"](), scope["inputs"]


def held_by(model):
    attributes = {name: value for name, value in vars(model).items() if isinstance(value, torch.Tensor)}
    return {**model._parameters, **model._buffers, **attributes}
