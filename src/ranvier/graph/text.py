"""Graphs as text, for people: one node to a line, operands first."""

from collections.abc import Iterator
from dataclasses import fields
from itertools import count

from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node

_SHOWN_ELEMENTS = 8


def dump(graph: Graph, *, sources: bool = True) -> str:
    """With `sources`, each line ends with where its node came from."""
    return "\n".join(_lines("graph", graph, "", count(), sources)) + "\n"


def op_name(op: ops.Op) -> str:
    if isinstance(op, ops.Elementwise):
        return op.fn.value
    return f"chip.{op.fn.value}" if isinstance(op, ops.Native) else type(op).__name__.lower()


def _lines(title: str, graph: Graph, indent: str, numbers: Iterator[int], sources: bool) -> Iterator[str]:
    names = {parameter: f"%{next(numbers)}" for parameter in graph.parameters}
    yield f"{indent}{title}({', '.join(f'{name}: {node.type}' for node, name in names.items())}) {{"
    for node in graph.nodes:
        if node in names:
            continue
        names[node] = f"%{next(numbers)}"
        nested = _nested(node.op)
        operands = ", ".join([*(names[arg] for arg in node.args), *_attributes(node, skip=nested)])
        typed = "" if isinstance(node.op, ops.Repeat | ops.While | ops.If | ops.Custom) else f": {node.type}"
        origin = f"  # {' '.join(str(node.source).split())}" if sources and str(node.source) else ""
        yield f"{indent}  {names[node]}{typed} = {op_name(node.op)}({operands}){origin}"
        for role, inner in nested.items():
            yield from _lines(role, inner, indent + "    ", numbers, sources)
    yield f"{indent}  return {', '.join(names[output] for output in graph.outputs)}"
    yield f"{indent}}}"


def _nested(op: ops.Op) -> dict[str, Graph]:
    if isinstance(op, ops.Prepared):
        return {"recipe": Graph((), (op.recipe,))}
    return {field.name: value for field in fields(op) if isinstance(value := getattr(op, field.name), Graph)}


def _attributes(node: Node, skip: dict[str, Graph]) -> list[str]:
    if isinstance(node.op, ops.Prepared):
        return ["nibbles=True"] if node.op.nibbles else []
    if isinstance(node.op, ops.Constant):
        shown = [str(element) for element in build.constant_value(node).flat[:_SHOWN_ELEMENTS]]
        return shown + ["..."] * (node.size > _SHOWN_ELEMENTS)
    if isinstance(node.op, ops.Elementwise | ops.Native):
        return []
    return [f"{f.name}={_value(getattr(node.op, f.name))}" for f in fields(node.op) if f.name not in skip]


def _value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_value, value))}]"
    if isinstance(value, ops.Window):
        changed = [field.name for field in fields(value) if getattr(value, field.name) != field.default]
        return f"{{{' '.join(f'{name}={getattr(value, name)}' for name in changed)}}}"
    return repr(value) if type(value) is str else str(value)
