"""Compiles a captured graph into a plan, and decides which ops, if any, fall back to the host."""

import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from ranvier import api
from ranvier.base.torch_tensors import to_array
from ranvier.errors import UnsupportedError, notify
from ranvier.frontends.torch import (
    Captured,
    Stage,
    has_values,
    is_operator,
    is_static,
    needed,
    op_name,
    source_of,
    to_model,
)
from ranvier.options import Settings
from ranvier.runtime import storage
from ranvier.runtime.package import Package
from ranvier.torch.analysis import unsupported
from ranvier.torch.errors import InputValueError
from ranvier.torch.plan import DeviceStep, HostStep, Plan

_PLACES_SHOWN = 3


@dataclass(frozen=True, kw_only=True)
class PartitionerConfig:
    """Asks `trace` to run on the host the ops that it cannot compile, and those named in `ops_to_partition`.

    A limit of -1 is no limit. `analyze_parameters["additional_ignored_ops"]` stay on the device whatever they are.
    """

    trace_kwargs: Mapping[str, Any] | None = None
    model_support_percentage_threshold: float = 0.5
    min_subgraph_size: int = -1
    max_subgraph_count: int = -1
    ops_to_partition: Collection[str] | None = None
    analyze_parameters: Mapping[str, Any] | None = None


def host_ops(captured: Captured, config: PartitionerConfig) -> set[fx.Node]:
    ignored = (config.analyze_parameters or {}).get("additional_ignored_ops", ())
    if absent := sorted(set(config.ops_to_partition or ()) - set(captured.histogram)):
        message = f"ops_to_partition names {absent[0]}, which the model does not have. analyze lists its operators."
        notify(message)
    chosen = {node for node in unsupported(captured) if op_name(node.target) not in ignored}
    return chosen | {
        node for node in needed(captured.module.graph) if op_name(node.target) in (config.ops_to_partition or ())
    }


def _is_plain_tensor(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and is_static(example) and example.layout is torch.strided


def phases(captured: Captured, on_host: Collection[fx.Node]) -> dict[fx.Node, int]:
    """Each call's turn, as early as can be: even turns are the device's, and odd ones the host's."""
    phase: dict[fx.Node, int] = {}
    for node in needed(captured.module.graph):
        earliest = max((phase.get(operand, 0) for operand in node.all_input_nodes), default=0)
        examples = [x.meta.get("val") for x in (node, *node.all_input_nodes) if x.op != "get_attr"]
        # Only tensors of known shape can cross between the two.
        stranded = bool(on_host) and not all(
            _is_plain_tensor(x) or (isinstance(x, tuple | list) and is_static(x)) for x in examples
        )
        is_host = node in on_host or stranded
        phase[node] = earliest if node.target is operator.getitem else earliest + (earliest + is_host) % 2
    return phase


def device_sizes(phase: Mapping[fx.Node, int]) -> Counter[int]:
    """How many operators each of the device's turns has."""
    return Counter(turn for node, turn in phase.items() if turn % 2 == 0 and is_operator(node))


def check_limits(phase: Mapping[fx.Node, int], config: PartitionerConfig) -> None:
    sizes = device_sizes(phase)
    share = sizes.total() / max(sum(map(is_operator, phase)), 1)
    if any(turn % 2 for turn in phase.values()) and share < config.model_support_percentage_threshold:
        problem, limit = (
            f"only {share:.0%} of the operators would run on the device",
            "model_support_percentage_threshold",
        )
    elif sizes and min(sizes.values()) < config.min_subgraph_size:
        problem, limit = f"a subgraph would have only {min(sizes.values())} operators", "min_subgraph_size"
    elif 0 <= config.max_subgraph_count < len(sizes):
        problem, limit = f"the device would run {len(sizes)} subgraphs", "max_subgraph_count"
    else:
        return
    advice = "Relax that limit, or rewrite the ops that analyze lists."
    raise InputValueError("partition-limit", f"{problem}, and {limit} is {getattr(config, limit)}. {advice}")


def announce(captured: Captured, phase: Mapping[fx.Node, int]) -> None:
    places: defaultdict[str, list[str]] = defaultdict(list)
    for node, turn in phase.items():
        if turn % 2 and is_operator(node):
            places[op_name(node.target)].append(str(source_of(node, captured.root)))
    if places:
        sizes = device_sizes(phase)
        lines = [
            f"\n  {len(found)} x {', '.join(list(dict.fromkeys(found))[:_PLACES_SHOWN])}" for found in places.values()
        ]
        summary = f"{sizes.total()} operators run on the device, in {len(sizes)} subgraphs. These run on the host CPU:"
        notify(summary + "".join(lines))


def _value_name(captured: Captured, node: fx.Node) -> str:
    if node in captured.weights or node in captured.constants:
        return f".{captured.names[node]}"
    return captured.names[node] if node in captured.inputs else f"%{node.name}"


def _host_step(captured: Captured, node: fx.Node) -> HostStep:
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload):
        namespace, function = "ops", "aten.reshape.default" if target is torch.ops.aten.view.default else str(target)
    elif target in (getattr(operator, op_name(target), None), getattr(torch, op_name(target), None)):
        namespace, function = "operator" if hasattr(operator, op_name(target)) else "torch", op_name(target)
    else:
        problem = f"{source_of(node, captured.root)} can run neither on the device nor on the host"
        raise UnsupportedError("unsupported-op", f"{problem}. Move it out of the traced model.")

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(plain, argument))
        return {"name": _value_name(captured, argument)} if isinstance(argument, fx.Node) else argument

    kwargs = {name: plain(value) for name, value in node.kwargs.items() if not isinstance(value, torch.memory_format)}
    return HostStep(namespace, function, plain(node.args), kwargs, _value_name(captured, node))


def _stages(captured: Captured, phase: Mapping[fx.Node, int]) -> dict[int, Stage]:
    whole = Stage.whole(captured)
    if not any(phase.values()):
        return {0: whole}
    # The host gets state from the first turn. State changes only once everything on the device has read it.
    readers: defaultdict[fx.Node, set[int]] = defaultdict(set)
    for node, turn in phase.items():
        for operand in node.all_input_nodes:
            readers[operand].add(turn)
    updates: defaultdict[int, dict[fx.Node, fx.Node]] = defaultdict(dict)
    for old, new in whole.updates.items():
        last = max([phase.get(new, 0), *readers[old]])
        updates[last + last % 2][old] = new
        readers[new].add(last + last % 2)
    for node in whole.outputs:
        readers[node].add(-1)
    stages = {}
    for turn in range(0, max(phase.values()) + 2, 2):
        calls = [node for node in phase if phase[node] == turn or (node.op == "get_attr" and turn in readers[node])]
        arriving = [node for node in (*captured.inputs, *phase) if phase.get(node, -1) < turn and node.op != "get_attr"]
        outputs = [node for node in calls if node.op != "get_attr" and readers[node] - {turn}]
        outputs += [node for node in captured.state if turn == 0 and any(reader % 2 for reader in readers[node])]
        if outputs or updates[turn]:
            stages[turn] = Stage(calls, [node for node in arriving if turn in readers[node]], outputs, updates[turn])
    return stages or {0: Stage([], [], [], {})}  # The package is also where the host's part is saved.


def compile_plan(captured: Captured, settings: Settings, phase: Mapping[fx.Node, int] | None = None) -> Plan:
    """Without `phase`, everything runs on the device."""
    phase, name = phase or {}, partial(_value_name, captured)
    state = {captured.names[node]: to_array(x) if has_values(x) else None for node, x in captured.state.items()}
    stages = _stages(captured, phase)
    steps: list[DeviceStep | HostStep] = []
    for turn in range(max([*phase.values(), *stages]) + 1):
        if stage := stages.get(turn):
            model = to_model(captured, stage)
            kept = {getattr(model.graph.parameters[index].op, "name", "") for index in model.state}
            dump = (
                settings.dump_ir / f"subgraph-{turn // 2}" if settings.dump_ir and len(stages) > 1 else settings.dump_ir
            )
            package = api.build(model, replace(settings, dump_ir=dump), {key: state[key] for key in kept})
            pairs = [name(node) for node in stage.outputs if node.meta["val"].is_complex()]
            steps.append(DeviceStep(package, list(map(name, stage.inputs)), list(map(name, stage.outputs)), pairs))
        elif turn % 2:
            steps += [_host_step(captured, node) for node in phase if phase[node] == turn]
    packages = [step.package for step in steps if isinstance(step, DeviceStep)]
    if len(packages) > 1:
        Package.combine({f"part_{index}": package for index, package in enumerate(packages)})
    on_host = {operand for node, turn in phase.items() if turn % 2 for operand in node.all_input_nodes}
    on_host.update(captured.outputs if any(phase.values()) else ())

    def for_host(tensors: Mapping[fx.Node, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name(node): tensor.detach().clone() for node, tensor in tensors.items() if node in on_host}

    return Plan(
        {name(node): _type(node) for node in captured.inputs},
        steps,
        list(map(name, captured.outputs)),
        {name(node): name(captured.updates[node]) for node in captured.inputs if node in captured.updates},
        for_host(captured.weights),
        for_host(captured.constants),
        state_types={captured.names[node]: _type(node) for node in captured.state},
        strides={name(node): tuple(x) for node, x in captured.strides.items() if node in captured.inputs},
        from_start=[name(node) for node in captured.from_start if node in captured.inputs],
        reshaped={name(node): axes for node, axes in captured.reshaped.items() if node in captured.inputs},
        tied=dict(captured.tied),
        constants={captured.names[node]: storage.digest(to_array(x)) for node, x in captured.constants.items()},
    )


def _type(node: fx.Node) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(map(int, node.meta["val"].shape)), node.meta["val"].dtype
