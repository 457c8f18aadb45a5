"""The statements of a function, as Python."""

import math
from collections.abc import Iterator, Sequence

from ranvier.base.affine import Var
from ranvier.emit.calls import call, type_name
from ranvier.machine import ir
from ranvier.machine.ir import Buffer, Memory

WIDTH = 120
INDENT = "    "
SITE = "site"
"""A collective's buffers need names that are unique in their launch, so its function is told where it is called."""


def wrapped(indent: str, head: str, arguments: list[str], tail: str = "") -> Iterator[str]:
    line = f"{indent}{head}({', '.join(arguments)}){tail}"
    together = f"{indent}{INDENT}{', '.join(arguments)}"
    if len(line) <= WIDTH:
        yield line
        return
    yield f"{indent}{head}("
    yield from [together] if len(together) <= WIDTH else (f"{indent}{INDENT}{argument}," for argument in arguments)
    yield f"{indent}){tail}"


def allocation(indent: str, name: str, buffer: Buffer, unique_name: str = "") -> Iterator[str]:
    if buffer.memory is Memory.REGISTER:
        yield f"{indent}{name} = nisa.register_alloc()"
        return
    shape: tuple[int, ...] = (buffer.partitions, buffer.size)
    memory = str(buffer.memory)
    if buffer.memory is Memory.HBM:
        shape, memory = (buffer.size,), "private_hbm" if buffer.private else "shared_hbm"
    arguments = [
        str(shape),
        f"dtype={'nl.tfloat32' if buffer.tfloat else type_name(buffer.dtype)}",
        f"buffer=nl.{memory}",
    ]
    yield from wrapped(
        indent, f"{name} = nl.ndarray", [*arguments, f"name={unique_name}"] if unique_name else arguments
    )


def exchanged(body: ir.Body) -> set[Buffer]:
    """The buffers of its collectives."""
    return {buffer for statement in body if isinstance(statement, ir.Exchange) for buffer in ir.buffers(statement)}


def body_lines(body: ir.Body, indent: str) -> Iterator[str]:
    named = exchanged(body)
    for statement in body:
        if isinstance(statement, ir.Instruction):
            name, arguments = call(statement)
            yield from wrapped(indent, name, [f"{key}={value}" for key, value in arguments.items()])
        elif isinstance(statement, ir.Allocate):
            buffer = statement.buffer
            yield from allocation(
                indent, buffer.name, buffer, f'f"{buffer.name}_{{{SITE}}}"' if buffer in named else ""
            )
        elif isinstance(statement, ir.GuestTurns):
            yield f"{indent}clock = {statement.guest}_turns(guest, clock, {statement.ticks})"
        else:
            yield from _loop(statement, indent)


def nest_of(loop: ir.Loop) -> tuple[list[Var], ir.Loop]:
    """The counters of the loops that hold nothing but one another, and the innermost of those."""
    counters, innermost = [loop.var], loop
    while len(innermost.body) == 1 and isinstance(innermost.body[0], ir.Loop) and not innermost.body[0].on_device:
        innermost = innermost.body[0]
        counters.append(innermost.var)
    return counters, innermost


def _loop(loop: ir.Loop, indent: str) -> Iterator[str]:
    counters, innermost = nest_of(loop)
    if loop.on_device:
        yield from ("", f"{indent}def {loop.var.name}(_):")
        yield from body_lines(loop.body, indent + INDENT)
        yield from ("", f"{indent}nl.fori_loop(0, {loop.var.extent}, {loop.var.name})")
    elif innermost.cuts:
        yield from _pipeline(counters, innermost, indent)
    else:
        yield f"{indent}for {loop.var.name} in range({loop.var.extent}):"
        yield from body_lines(loop.body, indent + INDENT)


def _pipeline(counters: Sequence[Var], loop: ir.Loop, indent: str) -> Iterator[str]:
    """One loop over all of `counters`, in which each stage lags the one before. Lists hand tiles down the stages."""
    stages = loop.stages
    made = [[each.buffer for each in stage if isinstance(each, ir.Allocate)] for stage in stages]
    used = [{buffer for statement in stage for buffer in ir.buffers(statement)} for stage in stages]
    taken = [[tile for tiles in made[:lag] for tile in tiles if tile in used[lag]] for lag in range(len(stages))]
    handed = dict.fromkeys(tile for tiles in taken for tile in tiles)
    trips, step, inner = math.prod(var.extent for var in counters), f"{loop.var.name}_step", indent + 2 * INDENT
    yield from (f"{indent}{tile.name}_tiles = []" for tile in handed)
    yield f"{indent}for {step} in range({trips + len(loop.cuts)}):"
    for lag, stage in enumerate(stages):
        yield f"{indent}{INDENT}if {stage_bounds(step, lag, len(loop.cuts), trips)}:"
        trip = f"{step} - {lag}" if lag else step
        yield from (f"{inner}{line}" for line in counter_lines(counters, trip))
        yield from (f"{inner}{tile.name} = {tile.name}_tiles[{trip}]" for tile in taken[lag])
        yield from body_lines(stage, inner)
        yield from (f"{inner}{tile.name}_tiles.append({tile.name})" for tile in made[lag] if tile in handed)


def stage_bounds(step: str, lag: int, last_lag: int, trips: int) -> str:
    bounds = [f"{step} >= {lag}"] if lag else []
    if lag < last_lag:
        bounds.append(f"{step} < {trips + lag}")
    return " and ".join(bounds)


def counter_lines(counters: Sequence[Var], trip: str) -> Iterator[str]:
    whole = f"({trip})" if " " in trip and counters[1:] else trip
    for place, var in enumerate(counters):
        below = math.prod(inner.extent for inner in counters[place + 1 :])
        value = f"{whole} // {below}" if below > 1 else whole
        yield f"{var.name} = {value} % {var.extent}" if place else f"{var.name} = {value}"
