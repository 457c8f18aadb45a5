"""Runs one module through Ranvier and through XLA CPU, and says what, if anything, is wrong.

Results that involve no rounding must be equal. For the others the tolerance is measured, not guessed: the module is
interpreted again with every rounding instruction disturbed by about its own error, and the result may be off by a few
times what that does to it.
"""

import re
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import ml_dtypes
import numpy as np
from jaxlib import xla_client

from ranvier import compiler
from ranvier.base.dtypes import DType
from ranvier.errors import Error, Notice
from ranvier.frontends import hlo
from ranvier.frontends.hlo.oracle import Oracle
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate, evaluate_node
from ranvier.graph.ir import Graph, rewrite
from ranvier.graph.ops import Fn
from ranvier.graph.optimize import optimize
from ranvier.graph.prepare import fold_weights
from ranvier.runtime.code import Code
from ranvier.runtime.package import Package
from tests.fuzz.hlo import LARGEST_WHOLE
from tests.support.legal import interpreted

STAGES = ("read", "optimize", "legalize", "package")

_TRIALS = 6
_MARGIN = 6
_LONG_SUM = 256
_EPSILON = float(np.finfo(np.float32).eps)
_APPROXIMATION = 4 * _EPSILON
"""How far, absolutely and relatively, two good float32 implementations of a function such as tanh lie apart."""
_ONE_ROUNDING = (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY)
_NO_ROUNDING = (Fn.SELECT, Fn.MAXIMUM, Fn.MINIMUM)


class Unjudgeable(Exception):
    """XLA cannot run the module, or it overflows, where the chip's behaviour is allowed to differ."""


@dataclass(frozen=True)
class Find:
    kind: str
    """The same for two failures that probably have one cause."""
    detail: str


def judge(module, options, stage="package", coverage=None):
    """`module` is HLO text. Gives a `Find` or `None`, and counts in `coverage` what it reached."""
    coverage = Counter() if coverage is None else coverage
    model = None
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            model = hlo.read(_parsed(module))
            arguments = [draw(parameter, options.native_int64) for parameter in model.graph.parameters]
            actual = _run(*_with_weights(model, arguments), options, stage, coverage)
    except Exception as error:
        if model and getattr(error, "code", "") in ("nki-nan", "op-contract") and stage != "read":
            _require_finite(model.graph, arguments)
        return _crash(error)
    coverage.update(f"op {name}" for name in model.histogram)
    if _mismatch(model.graph, arguments, actual, reference(module, arguments)) is None:
        return None
    coverage["with a second reference, computed op by op"] += 1
    return _mismatch(model.graph, arguments, actual, reference(_op_by_op(module), arguments))


def _op_by_op(text):
    """A barrier after each op, since some of XLA's simplifications are wrong at the edges.

    It drops the `abs` of a square that wraps, and merges two dynamic slices without clamping the first one's start.
    """
    computed = r"(?m)^ *(ROOT )?([\w.%-]+) = (\w+\[\S*) ((?!parameter|constant).*)"
    return "\n}\n".join(
        re.sub(computed, r"\2_whole = \3 \4\n\1\2 = \3 opt-barrier(\2_whole)", computation)
        if "ENTRY" in computation or re.search(r"\) parameter\(0\)", computation)
        else computation
        for computation in text.split("\n}\n")
    )


def reference(module, arguments):
    try:
        return Oracle(_parsed(_for_xla(module)))(*arguments)
    except Error as error:
        raise Unjudgeable(error.message.splitlines()[0]) from None


def _parsed(text):
    """In this process, which is quicker than the front end's own guarded parser."""
    return xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def _for_xla(text):
    """The same values without layouts, and with a dot's operands widened first, which XLA CPU may fail to do."""
    text = re.sub(r"\]\{[\d,]*\}", "]", text)
    extents = dict(re.findall(r"([\w.%-]+) = \w+(\[[\d,]*\])", text))

    def widened(match):
        root, name, shape, *operands = match.groups("")
        lines = [f"{name}_{side} = f32{extents[x]} convert({x})\n" for side, x in zip("ab", operands, strict=True)]
        return f"{''.join(lines)}{root}{name} = f32{shape} dot({name}_a, {name}_b)"

    return re.sub(r"(ROOT )?([\w.%-]+) = f32(\[[\d,]*\]) dot\((\S+), (\S+)\)", widened, text)


def draw(parameter, wide_integers=False):
    """An argument of the kind that the parameter's name asks for."""
    kind = parameter.op.name.removeprefix("weight_").removeprefix("donated_").split(".")[0]
    random, shape, dtype = np.random.default_rng(list(parameter.op.name.encode())), parameter.shape, parameter.dtype
    if dtype is DType.PRED:
        values = random.random(shape) < 0.5
    elif kind == "whole":
        values = random.integers(-LARGEST_WHOLE * (dtype.is_signed or dtype.is_float), LARGEST_WHOLE + 1, shape)
    elif kind.startswith("below_"):
        values = random.integers(-dtype.is_signed, int(kind.removeprefix("below_")) + 1, shape)
    elif dtype.is_float:
        values = random.standard_normal(shape, np.float32)
        specials = random.choice(np.float32([np.inf, -np.inf, np.nan, -0.0, 0.5, -2.5]), shape)
        values = np.where(random.random(shape) < 0.2, specials, values) if kind == "special" else values
    else:
        bits = dtype.bits if wide_integers else min(dtype.bits, 32)
        bytes_type = f"{'i' if dtype.is_signed else 'u'}{bits // 8}"
        values = np.frombuffer(random.bytes(parameter.size * bits // 8), bytes_type).reshape(shape)
        values = values >> (random.integers(0, bits, shape) * random.integers(0, 2, shape)).astype(bytes_type)
    return np.asarray(values).astype(dtype.numpy)


def _with_weights(model, arguments):
    """Makes weights, as the PyTorch front end would, or donors of the parameters whose names ask for it."""
    weights, kept, nodes = {}, [], {}
    for node, value in zip(model.graph.parameters, arguments, strict=True):
        if node.op.name.startswith("weight_"):
            weights[node.op.name], nodes[node] = value, build.weight(node.op.name, node.shape, node.dtype)
        else:
            nodes[node] = build.parameter(len(kept), node.shape, node.dtype, node.op.name)
            kept.append((nodes[node], value))
    outputs = rewrite(Graph((), model.graph.outputs), nodes.get).outputs
    graph = Graph(tuple(node for node, _ in kept), outputs)
    donors = {node.type: index for index, node in enumerate(graph.parameters) if node.op.name.startswith("donated_")}
    aliases = {index: donors.pop(node.type) for index, node in enumerate(outputs) if node.type in donors}
    return replace(model, graph=graph, weights=weights, aliases=aliases), [value for _, value in kept]


def _run(model, arguments, options, stage, coverage):
    if stage != "package":
        graph = model.graph if stage == "read" else fold_weights(optimize(model.graph, options))
        if stage == "legalize":
            types = {"native_int64": options.native_int64, "narrow_float64": options.narrow_float64}
            return interpreted(graph, *arguments, weights=model.weights, **types)
        return evaluate(graph, arguments, model.weights)

    def observe(name, seconds, show):
        if name == "schedule":
            coverage.update({f"schedule {family}" for family in re.findall(r"^# (\w+) for ", show(), re.M)})

    compiled = compiler.compile_model(model, options, observe)
    launches = compiled.program.launches
    assert all(launch.instructions <= options.max_instructions for launch in launches), "a launch is too long"
    reached = {
        "split launches": sum(launch.instructions for launch in launches) > options.max_instructions,
        "an extent over 512": any(max(node.shape, default=0) > 512 for node in model.graph.nodes),
        "tensors of several tiles": any(node.size > 128 * 512 for node in model.graph.nodes),
        "empty tensors": any(node.size == 0 for node in model.graph.nodes),
        "donation": bool(model.aliases),
        "weights": bool(model.weights),
    }
    coverage.update(f"with {what}" for what, holds in reached.items() if holds)
    return Package.assemble(Code.of(model, compiled), model.weights, {}).run(*arguments, device="sim", strict=True)


def _crash(error):
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    place = traceback.extract_tb(cause.__traceback__)[-1]
    gist = re.sub(r"[\d_]+|%\S+|\S+\.py\S*|(from|in) \S+", "", str(cause).splitlines()[0] if str(cause) else "")[:70]
    return Find(f"{type(cause).__name__} in {place.name}: {gist}", "".join(traceback.format_exception(cause)[-4:]))


def _rounds(node):
    return node.dtype.is_float and node.source.name.startswith("rounded")


def _require_finite(graph, arguments):
    def watch(node, value):
        computes = isinstance(node.op, ops.Elementwise) and node.op.fn not in _NO_ROUNDING
        if computes and _rounds(node) and not (value.astype(np.float32) < np.inf).all():
            raise Unjudgeable(f"{node.source.name} is not finite")

    evaluate(graph, arguments, watch=watch)


def _require_varied_terms(graph, arguments):
    """The roundings of a long sum of equal terms do not cancel, so its error depends on the order, in XLA too."""
    values = {}

    def watch(node, value):
        values[node] = value
        if isinstance(node.op, ops.Dot) and _rounds(node) and node.args[0].shape[2] > _LONG_SUM:
            left, right = (values[arg] for arg in node.args)
            if (left == left[:, :, :1]).all() and (right == right[:, :1]).all():
                raise Unjudgeable(f"{node.source.name} sums many equal terms")

    evaluate(graph, arguments, watch=watch)


def _disturbed(graph, arguments, seed):
    """Odd seeds push all elements of a tensor one way, as a biased approximation would."""
    random, values = np.random.default_rng(seed), {}

    def watch(node, value):
        values[node] = value
        is_f64_constant = node.dtype is DType.F64 and isinstance(node.op, ops.Constant)
        if is_f64_constant and (value.astype(np.float32) == value).all():
            return None  # It narrows exactly, and a whole exponent must stay whole.
        if not (is_f64_constant or _rounds(node)) or isinstance(node.op, ops.View | ops.Parameter):
            return None
        error = _own_error(node, np.abs(value.astype(np.float64)), values)
        noise = random.uniform(0.5, 1, value.shape) * random.choice((-1, 1), () if seed % 2 else value.shape)
        return np.asarray(value.astype(np.float64) + np.nan_to_num(error, posinf=0) * noise).astype(value.dtype)

    return evaluate(graph, arguments, watch=watch)


def _own_error(node, magnitude, values):
    limits = ml_dtypes.finfo(np.float32 if node.dtype is DType.F64 else node.dtype.numpy)
    step, op = float(limits.eps), node.op
    rounding = step * magnitude + float(limits.smallest_subnormal) * (magnitude > 0)
    rounding += np.where(magnitude < np.finfo(np.float32).tiny, magnitude, 0)  # XLA CPU flushes subnormals.
    if isinstance(op, ops.Dot | ops.Conv) or (isinstance(op, ops.Reduce | ops.ReduceWindow) and op.fn is Fn.ADD):
        terms = evaluate_node(node, [np.abs(values[arg]) for arg in node.args]).astype(np.float64)
        return rounding + 2 * (_EPSILON if len(node.args) == 2 else step) * terms
    if isinstance(op, ops.Elementwise) and op.fn not in _ONE_ROUNDING + _NO_ROUNDING:
        return rounding + _APPROXIMATION * (1 + magnitude)
    moves = isinstance(op, ops.Constant) and node.dtype is not DType.F64
    return 0 * magnitude if moves or getattr(op, "fn", None) in _NO_ROUNDING else rounding


def _mismatch(graph, arguments, actual, expected):
    @cache
    def trial(seed):
        return evaluate(graph, arguments) if seed is None else _disturbed(graph, arguments, seed)

    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return Find("wrong type", f"output {index} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}")
        allowed, wrong = 0, ours != theirs
        for seed in range(_TRIALS if graph.outputs[index].dtype.is_float else 0):
            if not wrong.any():
                break
            with np.errstate(invalid="ignore"):
                shift = np.abs(trial(seed)[index].astype(np.float64) - trial(None)[index].astype(np.float64))
                allowed = max(allowed, _MARGIN * shift[np.isfinite(shift)].max(initial=0))
                wrong = ~np.isclose(ours.astype(np.float64), theirs.astype(np.float64), 0, allowed, equal_nan=True)
        if wrong.any():
            _require_finite(graph, arguments)
            _require_varied_terms(graph, arguments)
            at = tuple(np.argwhere(wrong)[0].tolist())
            detail = f"output {index}: {wrong.sum()} of {wrong.size} differ by over {allowed:.3g}"
            return Find("mismatch", f"{detail}; at {at} it is {ours[at]}, not {theirs[at]}")
    return None
