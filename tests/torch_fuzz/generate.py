"""Grows a program one statement at a time, and keeps a statement only if eager PyTorch runs it without rounding.

So a compiled program must give exactly eager's values, whatever order it sums in and whichever type it keeps them in.
"""

import random
import re
import warnings
from dataclasses import replace

import torch

from tests.torch_fuzz import forms
from tests.torch_fuzz.program import CALLS, FLOATS, INTEGERS, TYPES, Program, held_by, load

_WORDS = {
    "small": ["-1", "0", "1", "2"],
    "bit": ["0", "1"],
    "count": ["1", "2", "3"],
    "flag": ["True", "False"],
    "compare": ["<", "<=", "==", "!=", ">", ">="],
    "bitwise": ["&", "|", "^"],
    "unary": ["neg", "abs", "relu", "floor", "ceil", "round", "trunc", "square"],
    "reduce": ["sum", "amax", "amin", "any", "all", "prod"],
    "float_type": list(FLOATS),
    "integer_type": list(INTEGERS),
}
_KINDS = {
    "x": lambda name, x: True,
    "f": lambda name, x: x.is_floating_point(),
    "i": lambda name, x: x.dtype in INTEGERS.values(),
    "b": lambda name, x: x.dtype is torch.bool,
    "s": lambda name, x: name.startswith("self.s"),
}
_LARGEST, _FINEST, _MOST_ELEMENTS = 2**10, 2**-6, 2000


class Blanks(dict):
    """The text of each blank in one statement. An `IndexError` says that nothing suits it."""

    def __init__(self, rng, values, form):
        super().__init__()
        self.rng, self.values = rng, values
        self.subject = values[self[re.search(r"{([xfibs])}", form)[1]]]

    def __missing__(self, blank):
        if blank in _WORDS:
            self[blank] = self.rng.choice(_WORDS[blank])
        elif blank in _KINDS:
            self[blank] = self._pick(_KINDS[blank])
        else:
            self[blank] = getattr(self, f"_{blank}")()
        return self[blank]

    def _pick(self, suits):
        """The latest values are the likeliest, so that statements form chains."""
        names = [name for name, value in self.values.items() if suits(name, value)]
        return self.rng.choice(names[-3:] if self.rng.random() < 0.5 else names)

    def _new(self):
        return f"v{sum(name.startswith('v') for name in self.values)}"

    def _y(self):
        def suits(_, x):
            pairs = zip(x.shape[::-1], self.subject.shape[::-1], strict=False)
            is_defined = self.subject.is_floating_point() or not x.is_floating_point()  # An integer has no NaN.
            return is_defined and x.ndim <= self.subject.ndim and all(own in (1, other) for own, other in pairs)

        return self._pick(suits)

    _z = _y

    def _same(self):
        return self._pick(lambda _, x: (x.shape, x.dtype) == (self.subject.shape, self.subject.dtype))

    def _mask(self):
        name = self._pick(lambda _, x: x.shape == self.subject.shape)
        return name if self.values[name].dtype is torch.bool else f"({name} {self['compare']} {self['count']})"

    def _rows(self):
        return self["mask"] + "[..., 0]" * (self.subject.ndim - 1)

    def _number(self):
        special = ["0.5", "-1.5", "inf", "-inf", "nan"] if self.subject.is_floating_point() else []
        return self.rng.choice(["0", "1", "2", "3", "-2", *special])

    def _d(self):
        return self.rng.choice(range(-self.subject.ndim, self.subject.ndim))

    _e = _d

    def _n(self):
        return self.subject.shape[self["d"]]

    def _k(self):
        return self.rng.choice(range(-self["n"], self["n"]))

    def _index(self):
        return f"({self['i']}.flatten()[:3].long() % {self['n']})"

    def _order(self):
        return f"((torch.arange({self['n']}) + {self['i']}.flatten()[0].long()) % {self['n']})"

    def _slices(self):
        choices = [":", ":", "1:", ":-1", "::2", "1::2", ":2", "0", "-1"]
        return ", ".join(self.rng.choices(choices, k=self.rng.randint(0, self.subject.ndim))) or "..."


def _start(rng):
    shape = tuple(rng.choice([1, 2, 2, 3, 3, 4, 4, 5]) for _ in range(rng.choice([1, 2, 2, 2, 3])))
    if rng.random() < 0.05:
        shape = (130, *shape[1:2])  # More than the chip has lanes.
    main = rng.choice(["F32", "F32", "F32", "F16", "BF16", "I64", "I32"])

    def tensor(seed, dtype=None):
        dtype = dtype or (main if rng.random() < 0.7 else rng.choice(list(TYPES)))
        own = shape if rng.random() < 0.75 else shape[rng.randint(1, len(shape)) :]
        odd = rng.choice([0, 0, 0.1, 0.3]) if dtype in FLOATS else 0
        if len(own) == 2 and rng.random() < 0.15:
            return f"data({seed}, {own[::-1]}, {dtype}, {odd}).t()"
        return f"data({seed}, {own}, {dtype}, {odd})"

    ways = ['self.register_buffer("s{}", {})', 'self.register_buffer("s{}", {}, persistent=False)', "self.s{} = {}"]
    held = [rng.choice(ways).format(index, tensor(rng.randrange(999))) for index in range(rng.randint(1, 2))]
    if rng.random() < 0.2:
        held.append(rng.choice(ways).format(2, rng.choice(["self.s0", "self.s0[None]", "self.s0[None][..., -1:]"])))
    if rng.random() < 0.4:
        held.append(f"self.w = nn.Parameter({tensor(rng.randrange(999), 'F32')})")
    types = [main, None, rng.choice(["I64", "I64", "I32", "U8"])]
    return Program(tuple(held), tuple(tensor(f"{rng.randrange(999)} + call", dtype) for dtype in types))


def _run(program, *, wide):
    """Every tensor that the program can name, at the end of each call."""
    model, inputs = load(replace(program, results=("locals()",)).text, wide=wide)
    for call in range(CALLS):
        (variables,) = model(*inputs(call))
        named = {f"self.{name}": x for name, x in held_by(model).items()} | variables
        yield {name: x for name, x in named.items() if isinstance(x, torch.Tensor)}


def _flat(values):
    return torch.cat([x.flatten().double() for x in values.values()]).nan_to_num(0.25, 0.125, -0.125)


def _values_if_exact(program):
    try:
        for narrow, wide in zip(_run(program, wide=False), _run(program, wide=True), strict=True):
            flat = _flat(narrow)
            is_modest = flat.abs().max() <= _LARGEST and not (flat % _FINEST).any()
            if not (is_modest and flat.equal(_flat(wide))) or max(map(torch.numel, narrow.values())) > _MOST_ELEMENTS:
                return None
    except (RuntimeError, IndexError, TypeError, ValueError, NameError):
        return None
    return narrow


def _filled(rng, values, form):
    try:
        return form.format_map(Blanks(rng, values, form))
    except IndexError:
        return None


@torch.no_grad()
def generate(seed):
    rng = random.Random(seed)
    program, length = _start(rng), rng.randint(3, 10)
    values = _values_if_exact(program)
    weights, groups = zip(*forms.STATEMENTS, strict=True)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(6 * length):
            line = _filled(rng, values, rng.choice(rng.choices(groups, weights)[0]))
            longer = replace(program, body=(*program.body, line))
            if line and (found := _values_if_exact(longer)):
                program, values = longer, found
            if len(program.body) == length:
                break
    variables = [name for name in values if name.startswith("v")]
    unused = [name for name in variables if len(re.findall(rf"\b{name}\b", program.text)) == 1]
    results = dict.fromkeys([*unused[-3:], *variables[-1:], *rng.sample(list(values), 2)])
    rounded = rng.random() < 0.25 and _filled(rng, values, rng.choice(forms.listed(forms.ROUNDED)))
    return replace(program, results=(*results, *([rounded] if rounded else [])))
