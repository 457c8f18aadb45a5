"""Records `cond`, `while_loop` and their kin. A body may use and write any tensor from outside it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from ranvier.frontends.torch.captured import is_static
from ranvier.frontends.torch.recording.cells import Cell, View
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.numbers import SYMBOLS
from ranvier.frontends.torch.recording.recorder import Recorder
from ranvier.frontends.torch.recording.refusals import Refusal
from ranvier.frontends.torch.recording.tape import cone

Function = Callable[..., Any]

_LONGEST_UNROLLED = 16


@dataclass(frozen=True, slots=True)
class _Body:
    began: int
    structure: pytree.TreeSpec
    results: list[fx.Node]
    layouts: list[Geometry]
    written: dict[View, fx.Node]
    """The new value of each cell from outside that it writes."""
    assertions: list[fx.Node]

    def free(self, outputs: Sequence[fx.Node]) -> list[fx.Node]:
        """What it takes from outside."""

        def is_outside(node: fx.Node) -> bool:
            return node.meta["order"] < self.began or node.op == "placeholder"

        inside = cone([*outputs, *self.assertions], is_outside)
        return list(filter(is_outside, [*outputs, *(operand for node in inside for operand in node.all_input_nodes)]))


def run(recorder: Recorder, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    handlers: dict[str, Function] = {
        "cond": _cond,
        "while_loop": _while_loop,
        "scan": scan,
        "map_impl": _map,
        "flex_attention": _flex_attention,
    }
    if op.name() not in handlers:
        raise _unsupported(f"Ranvier has no {op.name()}", "Write it with torch.cond, torch.while_loop or other ops.")
    return handlers[op.name()](recorder, *args, **kwargs)


def _unsupported(problem: str, advice: str) -> Refusal:
    return Refusal("unsupported-op", f"{problem}. {advice}")


def _node(recorder: Recorder, value: Any) -> fx.Node:
    if not isinstance(value, Tensor):
        raise _unsupported("only tensors can pass through a branch or loop", "Make each operand and result a tensor.")
    if value.requires_grad and torch.is_grad_enabled():
        raise _unsupported("gradients cannot pass through a branch or loop", "Use torch.where, or a Python loop.")
    with torch._C.DisableTorchFunction():
        return recorder.read(recorder.view_of(value))


def _geometry(node: fx.Node) -> Geometry:
    with torch._C.DisableTorchFunction():
        if not is_static(example := node.meta["val"]):
            problem = "a tensor whose shape depends on data cannot enter or leave a branch or loop"
            raise Refusal("dynamic-shape", f"{problem}. Select inside it, or after it.")
        return Geometry.dense(tuple(map(int, example.shape)), example.dtype)


def _layouts(tensors: Sequence[Tensor], nodes: Sequence[fx.Node]) -> list[Geometry]:
    """Eager PyTorch keeps the strides through a branch or loop, and they decide whether a later reshape copies."""
    with torch._C.DisableTorchFunction():
        plain = list(map(_geometry, nodes))
        own = [Geometry.of(tensor)._replace(offset=0) for tensor in tensors]
    return [x if x.covers(dense.end) else dense for x, dense in zip(own, plain, strict=True)]


def _record(recorder: Recorder, function: Callable[[], Any], carried: Mapping[View, fx.Node]) -> _Body:
    """`carried` has the values that cells from outside are to hold at the start."""
    tape, cells = recorder.tape, recorder.cells
    began, older, outer = tape.length, cells.made, tape.assertions
    tape.assertions = []
    try:
        with cells.scope() as before:
            for view, node in carried.items():
                cells.write(view, node)
            counts = {view.cell: view.cell.contents.writes for view in carried}
            results, structure = pytree.tree_flatten(function())
            nodes = [_node(recorder, result) for result in results]

            def is_written(cell: Cell) -> bool:
                is_outside = cell.born < older or cell.outlives_calls
                return is_outside and not cell.derived and cell.contents.writes > counts.get(cell, before[cell].writes)

            views = [View(cell, before[cell].whole) for cell in before if is_written(cell)]
            with torch._C.DisableTorchFunction():
                written = {view: cells.read(view) for view in views}
                return _Body(began, structure, nodes, _layouts(results, nodes), written, tape.assertions)
    finally:
        tape.assertions = outer


def _finish(
    recorder: Recorder, op: Any, args: Sequence[Any], layouts: Sequence[Geometry], written: Sequence[View]
) -> Any:
    """Records the op, whose last results are the new values of `written`. Gives the others, as tensors."""
    tape = recorder.tape
    tape.locate()
    like = [*layouts, *(view.geometry or _geometry(view.cell.value) for view in written)]
    examples = [tape.example(Geometry.dense(geometry.shape, geometry.dtype)) for geometry in like]
    node = tape.call(op, args, {}, examples)
    if any(operand.meta.get("has_assertions") for operand in node.all_input_nodes):
        node.meta["asserts"] = True
        tape.assertions.append(node)
    results = [tape.item(node, index) for index in range(len(like))]
    own = len(results) - len(written)
    for view, value in zip(written, results[own:], strict=True):
        recorder.write(view, value)
    return [recorder.tensors(recorder.cells.new(*pair)) for pair in zip(results, layouts, strict=False)]


def _graph(recorder: Recorder, body: _Body, parameters: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.Node:
    node = recorder.tape.body(recorder.tape.cut(parameters, outputs, body.assertions)[0])
    node.meta["has_assertions"] = bool(body.assertions)
    return node


def _require_alike(problem: str, first: Sequence[fx.Node], second: Sequence[fx.Node]) -> None:
    if list(map(_geometry, first)) != list(map(_geometry, second)):
        raise _unsupported(problem, "Give them the same shapes and types.")


def _cond(recorder: Recorder, predicate: Any, then: Function, otherwise: Function, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, Tensor) and recorder.value(predicate) is not None:
        predicate = bool(predicate)
    if not isinstance(predicate, (Tensor, *SYMBOLS)):
        return (then if predicate else otherwise)(*operands)
    test = _node(recorder, predicate) if isinstance(predicate, Tensor) else recorder.numbers.node(predicate)
    sides = [_record(recorder, lambda side=side: side(*operands), {}) for side in (then, otherwise)]  # type: ignore[misc]
    with torch._C.DisableTorchFunction():
        written = list(sides[0].written | sides[1].written)
        outputs = [[*x.results, *(x.written.get(view) or recorder.cells.read(view) for view in written)] for x in sides]
        _require_alike("the two branches of torch.cond give different results", *outputs)
        free = list(dict.fromkeys(node for x, nodes in zip(sides, outputs, strict=True) for node in x.free(nodes)))
        graphs = [_graph(recorder, x, free, nodes) for x, nodes in zip(sides, outputs, strict=True)]
        results = _finish(recorder, torch.ops.higher_order.cond, [test, *graphs, free], sides[0].layouts, written)
    return pytree.tree_unflatten(results, sides[0].structure)


def _while_loop(
    recorder: Recorder, holds: Function, step: Function, initial: Sequence[Any], additional: Sequence[Any] = ()
) -> Any:
    tape, cells = recorder.tape, recorder.cells
    first = [_node(recorder, value) for value in initial]
    layouts = _layouts(initial, first)
    written: list[View] = []
    while True:  # What the body writes must be carried too, which is known only once it has been recorded.
        with torch._C.DisableTorchFunction():
            starts = [*first, *map(cells.read, written)]
            carried = [tape.placeholder(tape.example(_geometry(node))) for node in starts]

        def record(
            function: Function, carried: Sequence[fx.Node] = carried, written: Sequence[View] = written
        ) -> _Body:
            def call() -> Any:
                with torch._C.DisableTorchFunction():
                    tensors = [recorder.tensors(cells.new(*pair)) for pair in zip(carried, layouts, strict=False)]
                return function(*tensors, *additional)

            return _record(recorder, call, dict(zip(written, carried[len(first) :], strict=True)))

        test, body = record(holds), record(step)
        if test.written:
            raise _unsupported("the condition of torch.while_loop writes in place", "Write in the body.")
        if not (more := [view for view in body.written if view.cell not in {each.cell for each in written}]):
            break
        written += more
    with torch._C.DisableTorchFunction():
        latest = {view.cell: node for view, node in body.written.items()}
        outputs = [*body.results, *(latest[view.cell] for view in written)]
        _require_alike("the body of torch.while_loop gives other results than it takes", carried, outputs)
        fixed = [x for x in dict.fromkeys([*test.free(test.results), *body.free(outputs)]) if x not in carried]
        graphs = [
            _graph(recorder, x, [*carried, *fixed], nodes) for x, nodes in ((test, test.results), (body, outputs))
        ]
        results = _finish(recorder, torch.ops.higher_order.while_loop, [*graphs, starts, fixed], layouts, written)
    return tuple(results)


def scan(
    recorder: Recorder,
    combine: Function,
    initial: Sequence[Tensor],
    rows: Sequence[Tensor],
    additional_inputs: Sequence[Any] = (),
) -> Any:
    count, steps = len(initial), len(rows[0])

    def advance(index: Any, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
        results = combine(*carried, *(x[index] for x in rows), *additional_inputs)
        return list(results[:count]), list(results[count:])

    carried, first = advance(0, initial)
    if steps <= _LONGEST_UNROLLED or torch.is_grad_enabled():
        parts = [first]
        for index in range(1, steps):
            carried, part = advance(index, carried)
            parts.append(part)
        return [*carried, *(None if column[0] is None else torch.stack(column) for column in zip(*parts, strict=True))]
    stacked = [None if x is None else x.expand(steps, *x.shape).clone() for x in first]

    def step(index: Tensor, *carried: Tensor) -> list[Tensor]:
        following, part = advance(index, carried)
        for whole, x in zip(stacked, part, strict=True):
            if whole is not None:
                whole[index] = x
        return [index + 1, *following]

    start = torch.ones((), dtype=torch.int64)
    return [*_while_loop(recorder, lambda index, *_: index < steps, step, [start, *carried])[1:], *stacked]


def _map(recorder: Recorder, function: Function, rows: Sequence[Tensor], others: Sequence[Any]) -> Any:
    structures = []

    def flat(*operands: Any) -> list[Any]:
        results, structure = pytree.tree_flatten(function(*operands))
        structures.append(structure)
        return results

    results = scan(recorder, flat, [], rows, others)
    return pytree.tree_unflatten(results, structures[0])


def _flex_attention(_: Recorder, *args: Any, **kwargs: Any) -> Any:
    from ranvier.frontends.torch.recording.flexible import flex_attention  # It imports Dynamo, which takes seconds.

    return flex_attention(*args, **kwargs)
