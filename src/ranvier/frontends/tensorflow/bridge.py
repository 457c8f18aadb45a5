"""`python bridge.py MODEL FOLDER`, with the io-config on standard input, writes `answer.json` and `module.pb` there.

This is the only file that imports TensorFlow, and it imports nothing of Ranvier.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

v1 = tf.compat.v1

_EXAMPLE = '--io-config \'{"inputs": {"NAME": [[1, 224, 224, 3], "float32"]}, "outputs": ["NAME"]}\''
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_WRITES = re.compile(r"Assign|Resource(Scatter|Apply|SparseApply|StridedSliceAssign)|RngReadAndSkip")
_NO_RESULTS = ("Const", "Placeholder", "PlaceholderWithDefault", *_VARIABLES)


class Refusal(Exception):
    """Its arguments are an error code, the problem and the advice."""


@contextmanager
def refusing(code: str, problem: str, advice: str) -> Iterator[None]:
    """TensorFlow raises errors of many kinds for a bad model."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        cause = str(getattr(error, "message", error)) or type(error).__name__
        if lacking := re.search(r"unsupported operations .*? on XLA_CPU_JIT: (\w+)", cause):
            problem, cause = "TensorFlow cannot lower an op to XLA", lacking[1]
        cause = cause.strip().partition("\n\n")[0]  # A stack trace follows.
        raise Refusal(code, f"{problem}: {cause}", advice) from None


def read_graph(path: Path) -> Any:
    definition, data = v1.GraphDef(), path.read_bytes()
    try:
        definition.ParseFromString(data)
    except message.DecodeError:
        definition = text_format.Parse(data, v1.GraphDef())
    if not definition.node:
        raise ValueError("it has no nodes")
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(definition, name="")
    return graph


def serving_signature(signatures: Mapping[str, Any], is_needed: bool) -> tuple[dict[str, str], dict[str, str]]:
    """The tensors that are its inputs and its outputs, by key."""
    keys = sorted(key for key in signatures if not key.startswith("__"))
    if "serving_default" not in keys and len(keys) != 1:
        if not is_needed:
            return {}, {}
        problem = f"it has no signature serving_default, and its others are {keys}"
        raise Refusal("invalid-model", problem, f"Save it with one, or name the tensors: {_EXAMPLE}")
    signature = signatures["serving_default" if "serving_default" in keys else keys[0]]
    inputs, outputs = (
        {key: x[key].name for key in sorted(x, key=in_order)} for x in (signature.inputs, signature.outputs)
    )
    return inputs, outputs


def in_order(key: str) -> list[int | str]:
    """So that output_2 comes before output_10."""
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", key)]


def tensor_named(graph: Any, name: str, keys: Mapping[str, str]) -> Any:
    full = keys.get(name, keys.get(name.removesuffix(":0"), name if ":" in name else f"{name}:0"))
    try:
        return graph.get_tensor_by_name(full)
    except (KeyError, ValueError):
        known = [*keys] or [op.name for op in graph.get_operations() if op.type == "Placeholder" or is_result(op)]
        problem = f"it has no tensor {name}. Its inputs or outputs include {', '.join(known[:8])}"
        raise Refusal("bad-option", problem, "Correct the io-config.") from None


def is_result(op: Any) -> bool:
    return op.type not in _NO_RESULTS and bool(op.outputs) and not any(x.consumers() for x in op.outputs)


def results_of(graph: Any) -> list[Any]:
    """The first tensor of each op that nothing reads."""
    awaited = {other for op in graph.get_operations() for other in op.control_inputs}
    return [op.outputs[0] for op in graph.get_operations() if is_result(op) and op not in awaited]


def needed_by(outputs: Iterable[Any], fed: Iterable[Any]) -> set[Any]:
    cut = {tensor.name for tensor in fed}
    needed, waiting = set(), [tensor.op for tensor in outputs if tensor.name not in cut]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [*(tensor.op for tensor in op.inputs if tensor.name not in cut), *op.control_inputs]
    return needed


def op_types(definition: Any, ops: Iterable[Any]) -> set[str]:
    """Of `ops`, and of all that lies in the functions that they call."""
    functions = {function.signature.name: function for function in definition.library.function}
    types, waiting = set(), [op.node_def for op in ops]
    while waiting:
        types.add((node := waiting.pop()).op)
        called = [
            function.name for attribute in node.attr.values() for function in (attribute.func, *attribute.list.func)
        ]
        for name in node.op, *called:
            if name in functions:
                waiting += functions.pop(name).node_def
    return types


def stated_type(name: str, tensor: Any, shape: Sequence[int], dtype: str) -> Any:
    own = tensor.dtype.base_dtype
    if dtype != own.name or not tensor.shape.is_compatible_with(shape):
        problem = f"the input {name} is {own.name}{tensor.shape}, and the io-config says {dtype}{tuple(shape)}"
        raise Refusal("bad-option", problem, "Correct the io-config.")
    return tf.TensorSpec(shape, own)


def own_type(name: str, tensor: Any, notices: list[str]) -> Any:
    sizes = None if tensor.shape.rank is None else tensor.shape.as_list()
    if sizes is None or None in sizes[1:]:
        problem = f"the input {name} has the shape {tensor.shape}, and every size must be known"
        raise Refusal("dynamic-shape", problem, f"Give the sizes: {_EXAMPLE.replace('NAME', name, 1)}")
    if sizes[:1] == [None]:
        notices.append(f"the batch of {name} is left open, so it is compiled for 1. --io-config sets another.")
    return tf.TensorSpec([1 if size is None else size for size in sizes], tensor.dtype)


@dataclass(frozen=True, slots=True)
class Opened:
    graph: Any
    session: Any = None
    """For a SavedModel. It holds the variables' values."""
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    """The signature's tensors, by key."""


def opened(path: Path, needs_signature: bool) -> Opened:
    if not path.is_dir():
        with refusing("invalid-model", "it is not a GraphDef that TensorFlow can read", "Export it again."):
            return Opened(read_graph(path))
    with refusing("invalid-model", "TensorFlow cannot load this SavedModel", "Export it again."):
        session = v1.Session(graph=tf.Graph())
        with session.graph.as_default():
            signatures = v1.saved_model.load(session, [tf.saved_model.SERVING], str(path)).signature_def
    return Opened(session.graph, session, *serving_signature(signatures, needs_signature))


def other_inputs(model: Opened, needed: set[Any], keeps_unread: bool) -> dict[str, Any]:
    """Those that the io-config leaves out: the signature's, and then any other placeholders."""
    tensors = {key: model.graph.get_tensor_by_name(name) for key, name in model.inputs.items()}
    inputs = {key: tensor for key, tensor in tensors.items() if keeps_unread or tensor.op in needed}
    for op in model.graph.get_operations():
        if op.type == "Placeholder" and op in needed and op.outputs[0].name not in model.inputs.values():
            inputs[op.name] = op.outputs[0]
    return inputs


def frozen(model: Opened, needed: set[Any], ends: Iterable[Any]) -> Any:
    if not model.session and (variables := sorted(op.name for op in needed if op.type in _VARIABLES)):
        problem = f"it is not frozen, and has no value for the variable {variables[0]}"
        raise Refusal("invalid-model", problem, "Freeze it, or give the SavedModel.")
    definition = model.graph.as_graph_def()
    if writers := sorted(filter(_WRITES.match, op_types(definition, needed))):
        problem = f"it changes a variable, with {writers[0]}, and its variables would be compiled as constants"
        raise Refusal("unsupported-op", problem, "Export a model that takes its state as an input, and returns it.")
    if model.session:
        with refusing("invalid-model", "TensorFlow cannot freeze its variables", "Export a model for inference."):
            kept = sorted({tensor.op.name for tensor in ends})
            return v1.graph_util.convert_variables_to_constants(model.session, definition, kept)
    return definition


def lower(path: Path, config: Mapping[str, Any], notices: list[str]) -> tuple[bytes, list[str]]:
    """The HLO proto, and the names of its parameters."""
    model = opened(path, needs_signature=not config["outputs"])
    outputs = [tensor_named(model.graph, name, model.outputs) for name in config["outputs"] or model.outputs]
    if not (outputs := outputs or results_of(model.graph)):
        raise Refusal("invalid-model", "it computes nothing", f"Name the tensors: {_EXAMPLE}")
    inputs = {name: tensor_named(model.graph, name, model.inputs) for name in config["inputs"]}
    types = [stated_type(name, inputs[name], *described) for name, described in config["inputs"].items()]
    needed = needed_by(outputs, inputs.values())
    for name, tensor in other_inputs(model, needed, keeps_unread=not inputs).items():
        inputs[name] = tensor
        types.append(own_type(name, tensor, notices))
    definition = frozen(model, needed, [*outputs, *inputs.values()])
    proto = to_hlo(definition, [tensor.name for tensor in inputs.values()], types, [tensor.name for tensor in outputs])
    return proto, [name.removesuffix(":0") for name in inputs]


def to_hlo(definition: Any, inputs: Sequence[str], types: Sequence[Any], outputs: Sequence[str]) -> bytes:
    for node in definition.node:
        node.device = ""
    advice = "Move that step out of the model, or cut the graph around it with --io-config."
    with refusing("unsupported-op", "TensorFlow cannot lower it to XLA", advice):
        whole = v1.wrap_function(lambda: tf.graph_util.import_graph_def(definition, name=""), [])
        tensor = whole.graph.get_tensor_by_name
        pruned = whole.prune(list(map(tensor, inputs)), list(map(tensor, outputs)))

        def call(*arguments: Any) -> list[Any]:
            # The bridge leaves out a result that it knows by itself, such as a shape, unless an op stands between.
            return [tf.reshape(result, tf.shape(result)) for result in pruned(*arguments)]

        function = tf.function(call, jit_compile=True, autograph=False)
        # Given types and no values, it refuses an input that decides a shape, where it would build the value in.
        proto: bytes = function.experimental_get_compiler_ir(*types)(stage="hlo_serialized")
    return proto


def main() -> None:
    path, folder = map(Path, sys.argv[1:])
    notices: list[str] = []
    answer: dict[str, Any]
    try:
        proto, inputs = lower(path, json.load(sys.stdin), notices)
        (folder / "module.pb").write_bytes(proto)
        answer = {"inputs": inputs, "notices": notices}
    except Refusal as refusal:
        answer = dict(zip(("code", "problem", "advice"), refusal.args, strict=True))
    (folder / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
