"""Composes random HLO modules, several ops deep."""

import math
import random
import re
from dataclasses import replace

from tests.fuzz import arithmetic, layers, movement, spectra, sums
from tests.fuzz.hlo import Computation, Module, Value, tuple_type

_BUDGET_ODDS = {200: 30, 3000: 48, 40_000: 18, 400_000: 4}
"""About how many elements a tensor may have. Most graphs are small, so that many can be tried."""
_ELEMENTS_MAX = 20_000_000
_DEEPEST_NESTING = 2


def generate(seed):
    """The text of a module. A seed always gives the same one."""
    chooser = random.Random(seed)
    while _largest_tensor(text := _module(seed, chooser)) > _ELEMENTS_MAX:
        pass
    return text


def _largest_tensor(text):
    """A product of two tensors that are each within the budget can be far beyond it."""
    return max(math.prod(map(int, extents.split(","))) for extents in ["1", *re.findall(r"\w\[([\d,]+)\]", text)])


def _module(seed, chooser):
    module = Module(chooser, chooser.choices(list(_BUDGET_ODDS), list(_BUDGET_ODDS.values()))[0])
    entry = Computation(module)
    made = _grow(entry, chooser.randint(2, 7))
    text = "\n".join(entry.lines)
    unused = [value for value in made if f"{value.name}," not in text and f"{value.name})" not in text]
    entry.pack(unused[-3:] + [value for value in made if entry.chance(0.08)] or made[-1:])
    entry.finish()
    return "\n".join([f"HloModule fuzz_{seed}\n", *module.computations])


def _grow(c, steps):
    table = arithmetic.STEPS | movement.STEPS | sums.STEPS | layers.STEPS | spectra.STEPS
    table |= {loop: 1.5, branch: 1, call: 0.4} if c.depth < _DEEPEST_NESTING else {}
    made = []
    for step in c.random.choices(list(table), list(table.values()), k=steps):
        made.append(step(c))
        c.pool.append(made[-1])
    return made


def _carried(c):
    """Values to hand to a nested computation, and what it may assume of them whatever it does to them."""
    values = [c.tamed(c.pick(), 2) for _ in range(c.random.randint(1, 3))]
    return values, [Value("", x.dtype, x.shape, exact=not x.is_float, scale=2) for x in values]


def _opened(c, likes):
    """A nested computation that takes one tuple, and the tuple's elements."""
    inner = c.child()
    inner.pool = inner.unpack(inner.line("argument", tuple_type(likes), "parameter", [0]), likes)
    return inner, list(inner.pool)


def _next_values(c, given):
    """Does some work, and gives values of the same types as `given` that depend on it."""
    made, results = [x for x in _grow(c, c.random.randint(1, 3)) if x.finite and x.size], []
    for x in given:
        usable = [y for y in made if y.exact or x.is_float]
        if not usable or c.chance(0.25):
            results.append(x)
            continue
        y = c.random.choice(usable)
        if y.size != x.size:
            y = c.reshape(movement.sliced(c, y, [range(extent - 1, extent) for extent in y.shape]), ())
        y = c.convert(c.tamed(c.convert(y, "f32"), 2), x.dtype) if x.is_float else c.convert(y, x.dtype)
        y = c.reshape(y, x.shape) if y.size == x.size else c.broadcast(y, x.shape, ())
        mixed = c.compute("xor" if x.dtype == "pred" else "add", [x, y], 2)
        results.append(c.compute("sine", [mixed], 1) if x.is_float else mixed)
    return results


def loop(c):
    values, likes = _carried(c)
    limit = c.constant(c.random.randint(0, 3), "s32") if c.chance(0.5) else c.fresh((), "s32", "below_3")
    likes = [replace(limit, name=""), replace(limit, name=""), *likes]
    condition, (counter, bound, *_) = _opened(c, likes)
    condition.compare(counter, bound, "LT")
    condition_name = condition.finish()
    body, (counter, bound, *carried) = _opened(c, likes)
    body.pack([body.compute("add", [counter, body.constant(1, "s32")], 1), bound, *_next_values(body, carried)])
    initial = c.pack([c.constant(0, "s32"), limit, *values])
    attributes = f"condition={condition_name}, body={body.finish()}"
    return _some_result(c, c.line("while", tuple_type(likes), "while", [initial], attributes), likes)


def _arm(c, likes):
    arm, given = _opened(c, likes)
    arm.pack(_next_values(arm, given))
    return arm.finish()


def branch(c):
    values, likes = _carried(c)
    operand = c.pack(values)
    if c.chance(0.7):
        selector, arms = c.operand((), "pred"), [_arm(c, likes) for _ in range(2)]
        attributes = f"true_computation={arms[0]}, false_computation={arms[1]}"
    else:
        selector, arms = c.fresh((), "s32", "below_3"), [_arm(c, likes) for _ in range(3)]
        attributes = f"branch_computations={{{', '.join(arms)}}}"
    name = c.line("conditional", tuple_type(likes), "conditional", [selector, *[operand] * len(arms)], attributes)
    return _some_result(c, name, likes)


def call(c):
    values, likes = _carried(c)
    name = c.line("call", tuple_type(likes), "call", [c.pack(values)], f"to_apply={_arm(c, likes)}")
    return _some_result(c, name, likes)


def _some_result(c, name, likes):
    results = c.unpack(name, likes)
    c.pool += results[:-1]
    return results[-1]
