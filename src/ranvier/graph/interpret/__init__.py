"""The meaning of every op, in NumPy. It defines what passes must preserve, and prepares weights at compile time."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from ranvier.base.dtypes import Array
from ranvier.errors import UnsupportedError
from ranvier.graph import build, ops
from ranvier.graph.interpret import arithmetic, chip, movement, reductions
from ranvier.graph.interpret.chip import ContractViolation
from ranvier.graph.ir import Graph, Node, ordered

__all__ = ["ContractViolation", "Watcher", "evaluate", "evaluate_node"]

Watcher = Callable[[Node, Array], Array | None]
"""Shown each value as it is computed, in loops and branches too. What it returns, if anything, replaces the value."""

_NO_WEIGHTS: Mapping[str, Array] = MappingProxyType({})


def evaluate(
    graph: Graph,
    arguments: Sequence[Array],
    weights: Mapping[str, Array] = _NO_WEIGHTS,
    *,
    legalized: bool = False,
    watch: Watcher | None = None,
) -> list[Array]:
    """The graph's outputs, which may be read-only views of `arguments` and `weights`.

    `legalized` gives reductions and products the chip's meaning: integers too accumulate in float32.
    """
    with np.errstate(all="ignore"):
        return _Interpreter(weights, legalized, watch).run(graph, arguments)


def evaluate_node(node: Node, operands: Sequence[Array]) -> Array:
    """The value of one node that is neither a parameter, a weight nor control flow."""
    with np.errstate(all="ignore"):
        return _Interpreter(_NO_WEIGHTS, legalized=False).value(node, operands)


def _given(node: Node, value: Array) -> Array:
    value = np.asarray(value)
    if value.shape != node.shape or value.dtype != node.dtype.numpy:
        raise ContractViolation(node, f"the value given is {value.dtype}{list(value.shape)}")
    return value


def _fitting_float32(node: Node, value: Array) -> Array:
    if arithmetic.narrows_exactly(value):
        return value
    weights = [x.op.name for x in ordered([node]) if isinstance(x.op, ops.Weight)]
    problem = f"the model computes in float64 with {', '.join(weights) or node.source}, which float32 would change."
    raise UnsupportedError("float64", f"{problem} {arithmetic.NARROWING_ADVICE}")


@dataclass(frozen=True)
class _Interpreter:
    weights: Mapping[str, Array]
    legalized: bool
    watch: Watcher | None = None

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        values = {node: _given(node, value) for node, value in zip(graph.parameters, arguments, strict=True)}
        results: dict[Node, list[Array]] = {}
        uses = Counter([arg for node in graph.nodes for arg in node.args] + list(graph.outputs))
        for node in graph.nodes:
            if isinstance(node.op, ops.Repeat | ops.While | ops.If):
                results[node] = self.control(node.op, [values[arg] for arg in node.args])
            elif isinstance(node.op, ops.Custom):
                raise ContractViolation(node, "only the simulator can run a hand-written kernel")
            else:
                if isinstance(node.op, ops.Result):
                    values[node] = results[node.args[0]][node.op.index]
                elif node not in values:
                    values[node] = self.value(node, [values[arg] for arg in node.args])
                if self.watch and (replacement := self.watch(node, values[node])) is not None:
                    values[node] = replacement
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del (results if arg in results else values)[arg]
        return [values[output] for output in graph.outputs]

    def control(self, op: ops.Repeat | ops.While | ops.If, values: list[Array]) -> list[Array]:
        if isinstance(op, ops.If):
            return self.run(op.then if values[0] else op.otherwise, values[1:])
        if isinstance(op, ops.Repeat):
            for _ in range(op.count):
                values = self.run(op.body, values)
        else:
            while self.run(op.condition, values)[0]:
                values = self.run(op.body, values)
        return values

    def value(self, node: Node, operands: Sequence[Array]) -> Array:
        value = np.asarray(self._unrounded(node, operands)).astype(node.dtype.numpy, copy=False)
        if value.shape != node.shape:
            raise ContractViolation(node, f"the operands give the shape {list(value.shape)}")
        return value

    def _unrounded(self, node: Node, operands: Sequence[Array]) -> Array:
        match op := node.op:
            case ops.View():
                return movement.view(op, operands[0], node.shape)
            case ops.Elementwise(fn):
                return arithmetic.apply(fn, node.args[-1].dtype, *operands)
            case ops.Native(fn):
                return chip.apply(fn, node, *operands)
            case ops.Constant():
                return build.constant_value(node)
            case ops.Weight(name):
                return _given(node, self.weights[name])
            case ops.Prepared(recipe):
                return _Interpreter(self.weights, legalized=False).run(Graph((), (recipe,)), [])[0]
            case ops.FitsFloat32():
                return _fitting_float32(node, operands[0])
            case ops.Iota(axis):
                return movement.view(ops.Broadcast((axis,)), np.arange(node.shape[axis]), node.shape)
            case ops.Convert():
                return arithmetic.convert(operands[0], node.args[0].dtype, node.dtype)
            case ops.Afresh():
                return operands[0]
            case ops.Bitcast():
                return operands[0].view(node.dtype.numpy)
            case ops.Pad(low, interior):
                return movement.pad(operands[0], operands[1], low, interior, node.shape)
            case ops.Concatenate(axis):
                return np.concatenate(operands, axis)
            case ops.Gather(pitch):
                return movement.gather(node, operands[0], operands[1], pitch)
            case ops.Scatter(pitch):
                return movement.scatter(node, operands[0], operands[1], operands[2], pitch)
            case ops.Pick():
                return movement.pick(node, operands[0], operands[1])
            case ops.Largest():
                return movement.largest(node, operands[0])
            case ops.Scan():
                return reductions.scan(op, node, operands[0], self.legalized)
            case ops.Reduce() | ops.ReduceWindow():
                return reductions.reduce(op, node, operands[0], self.legalized)
            case ops.ScaledDot():
                return reductions.scaled_dot(op, node, operands)
            case ops.Dot():
                return reductions.dot(node, operands[0], operands[1], self.legalized)
            case ops.Conv():
                return reductions.conv(op, node, operands[0], operands[1], self.legalized)
            case ops.Softmax(zero_masked_rows):
                return reductions.softmax(operands[0], node.args[0].dtype, zero_masked_rows)
            case ops.Attend(log_sums=True):
                return reductions.log_sums(operands[0], node.args[0].dtype)
            case ops.Attend(zero_masked_rows):
                probabilities = reductions.softmax(operands[0], node.args[0].dtype, zero_masked_rows)
                return reductions.dot(node, probabilities.astype(operands[1].dtype), operands[1], self.legalized)
        raise ContractViolation(node, "there is no value")
