"""Recurrent layers. The inputs of all steps go through one matmul, and a long sequence becomes a loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import Call, aten, rule, widened
from ranvier.frontends.torch.rules.contractions import linear
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

Cell = Callable[..., list[Node]]
"""From the projected input, the projected hidden state and the states, to the next states. The hidden one is first."""

_STEPS_IN_A_TRIP = 25
"""Each trip of a loop is a launch, which takes as long as several steps."""


def _gates(x: Node, count: int) -> list[Node]:
    width = x.shape[1] // count
    return [build.slice_axis(x, 1, gate * width, (gate + 1) * width) for gate in range(count)]


_sigmoid, _tanh = partial(build.apply, Fn.SIGMOID), partial(build.apply, Fn.TANH)


def _lstm(x: Node, recurrent: Node, hidden: Node, cell: Node) -> list[Node]:
    admit, forget, candidate, emit = _gates(build.add(x, recurrent), 4)
    cell = build.add(build.multiply(_sigmoid(forget), cell), build.multiply(_sigmoid(admit), _tanh(candidate)))
    return [build.multiply(_sigmoid(emit), _tanh(cell)), cell]


def _gru(x: Node, recurrent: Node, hidden: Node) -> list[Node]:
    ours, theirs = _gates(x, 3), _gates(recurrent, 3)
    reset, keep = (_sigmoid(build.add(ours[gate], theirs[gate])) for gate in (0, 1))
    candidate = _tanh(build.add(ours[2], build.multiply(reset, theirs[2])))
    return [build.add(candidate, build.multiply(keep, build.subtract(hidden, candidate)))]


def _tanh_cell(x: Node, recurrent: Node, hidden: Node) -> list[Node]:
    return [_tanh(build.add(x, recurrent))]


def _relu_cell(x: Node, recurrent: Node, hidden: Node) -> list[Node]:
    return [build.maximum(build.add(x, recurrent), 0)]


def _sweep(
    cell: Cell, call: Call, x: Node, states: Sequence[Node], weights: Sequence[Node], has_biases: bool
) -> tuple[Node, list[Node]]:
    """One layer, forwards in time: every hidden state, and the last states."""
    count, steps = len(states), x.shape[0]
    projected = linear(call, build.convert(x, call.dtype), weights[0], weights[2] if has_biases else None)

    def advance(current: Node, states: Sequence[Node], weight: Node, *others: Node) -> list[Node]:
        bias, projections = (others[0], others[1:]) if has_biases else (None, others)
        recurrent = linear(call, build.convert(states[0], call.dtype), weight, bias)
        hidden, *rest = cell(build.reshape(current, recurrent.shape), recurrent, *states)
        for projection in projections:
            hidden = linear(call, build.convert(hidden, call.dtype), projection, None)
        return [hidden, *rest]

    def unrolled(inputs: Node, states: Sequence[Node], *fixed: Node) -> tuple[Node, list[Node]]:
        outputs = []
        for step in range(inputs.shape[0]):
            states = advance(build.slice_axis(inputs, 0, step, step + 1), states, *fixed)
            outputs.append(build.reshape(states[0], (1, *states[0].shape)))
        return build.concatenate(outputs, 0), list(states)

    fixed = [weights[1], *weights[3 if has_biases else 2 :]]
    if steps <= _STEPS_IN_A_TRIP:
        return unrolled(projected, states, *fixed)

    def body(trip: Node, inputs: Node, history: Node, *carried: Node) -> list[Node]:
        outputs, states = unrolled(library.take(inputs, trip, 0), carried[:count], *carried[count:])
        history = library.put_points(history, [trip], [0], outputs, unique=True)
        return [build.add(trip, 1), inputs, history, *states, *carried[count:]]

    length = min(range(_STEPS_IN_A_TRIP, _STEPS_IN_A_TRIP // 2, -1), key=lambda length: steps % length)
    trips, rest = divmod(steps, length)
    inputs = build.reshape(build.slice_axis(projected, 0, 0, trips * length), (trips, length, *projected.shape[1:]))
    history = build.full((trips, length, *states[0].shape), 0, states[0].dtype)
    initial = [build.scalar(0, DType.S32), inputs, history, *states, *fixed]
    _, _, history, *final = build.repeat(trips, build.function(initial, body), initial)
    history = build.reshape(history, (trips * length, *states[0].shape))
    if not rest:
        return history, final[:count]
    outputs, last = unrolled(build.slice_axis(projected, 0, steps - rest, steps), final[:count], *fixed)
    return build.concatenate([history, outputs], 0), last


def network(
    cell: Cell,
    call: Call,
    x: Node,
    initial: Node | Sequence[Node],
    weights: Sequence[Node],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if train and dropout:
        return NotImplemented
    initial = [initial] if isinstance(initial, Node) else initial
    directions, finals = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    x = build.move_axis(x, 1, 0) if batch_first else x
    for layer in range(layers):
        halves = []
        for index in range(layer * directions, (layer + 1) * directions):
            backwards = [0] if index % directions else []
            states = [widened(build.reshape(build.slice_axis(s, 0, index, index + 1), s.shape[1:])) for s in initial]
            own = weights[index * each : (index + 1) * each]
            history, last = _sweep(cell, call, build.reverse(x, backwards), states, own, has_biases)
            halves.append(build.reverse(history, backwards))
            finals.append([build.reshape(state, (1, *state.shape)) for state in last])
        x = build.concatenate(halves, 2)
    x = build.move_axis(x, 1, 0) if batch_first else x
    return x, *(build.concatenate(states, 0) for states in zip(*finals, strict=True))


for _target, _cell in (aten.lstm, _lstm), (aten.gru, _gru), (aten.rnn_tanh, _tanh_cell), (aten.rnn_relu, _relu_cell):
    rule(_target.input)(partial(network, _cell))
