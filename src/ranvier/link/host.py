"""Builds the program that the host runs: launches, control flow, and when each tensor may be released."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.base.gc import dismantle
from ranvier.base.location import Source
from ranvier.graph import build, ops
from ranvier.graph.handwritten import Handwritten
from ranvier.graph.ir import Graph, Node, located
from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Block, Control, Run, Tensor, sources_of
from ranvier.link.cuts import Item, cut
from ranvier.link.functions import Functions, bulk
from ranvier.link.hbm import check_addressable, check_fits
from ranvier.link.homes import Homes, lives_in
from ranvier.link.launch import Use, wire
from ranvier.link.pairs import Company, Pairing
from ranvier.link.prefetch import fetch_ahead, keep_weights
from ranvier.link.relay_code import Relay
from ranvier.link.relays import Relays
from ranvier.machine.code import Function, KernelCode, LaunchCode, Packing
from ranvier.machine.cost import busiest_ns
from ranvier.machine.ir import Buffer, Memory
from ranvier.machine.weave import weave
from ranvier.options import Options
from ranvier.runtime import program
from ranvier.runtime.program import Call, KernelCall, Launch, Program, Release, Rename, Step
from ranvier.schedule.plan import Budget
from ranvier.target import TARGETS


class Linked(NamedTuple):
    program: Program
    launches: dict[LaunchCode, str]
    preparation: Graph
    handwritten: dict[Handwritten, str]
    """The launch of each of the user's kernels. `program` calls these, but does not yet list them."""


def link(
    block: Block,
    codes: Mapping[Kernel, KernelCode],
    functions: Mapping[Kernel, Functions],
    options: Options,
    budget: Budget,
) -> Linked:
    linker = _Linker(codes, functions, options, Relays(block, functions, budget))
    linked = linker.link(block)
    dismantle(linker.pairing, linker.relays, linker.homes)
    return linked


class _Linker:
    def __init__(
        self,
        codes: Mapping[Kernel, KernelCode],
        functions: Mapping[Kernel, Functions],
        options: Options,
        relays: Relays,
    ) -> None:
        self.codes, self.functions, self.options, self.target = codes, functions, options, TARGETS[options.target]
        self.names: dict[Tensor, str] = {}
        self.aliases: dict[Tensor, Tensor] = {}
        self.packed: dict[tuple[Tensor, Packing], Tensor] = {}
        self.launches: dict[LaunchCode, str] = {}
        self.handwritten: dict[Handwritten, str] = {}
        self.identities: dict[tuple[Function, tuple[int, ...]], int] = {}
        self.items: dict[Function, Item] = {}
        for kernel, (_, parts) in functions.items():
            time_ns = busiest_ns(codes[kernel].pieces, self.target) / len(parts)
            for function in parts:
                self._measure(function, codes[kernel].overhead, time_ns)
        self.relays = relays
        self.pairing, self.weave = Pairing(codes, functions, options), cache(weave)
        self.homes = Homes(self.target, options.lnc)
        self.token = Tensor(1, DType.S32, Source(), build.full([1], 0, DType.S32))
        self.live: dict[Tensor, None] = {}
        self.peak: tuple[int, tuple[Tensor, ...]] = 0, ()

    def _measure(self, function: Function, overhead: int, time_ns: float) -> None:
        barriers = len(function.operands) if self.options.lnc > 1 else 0
        size = bulk(function.body, self.options.max_instructions, self.target) + overhead + barriers
        self.items[function] = Item(0, size, time_ns / self.target.launch_ns)

    def link(self, block: Block) -> Linked:
        self.live = dict.fromkeys(block.parameters)
        self._note_peak(())
        steps = self._block(block, keep=())
        outputs = tuple(self._name(self._real(tensor)) if tensor.size else None for tensor in block.outputs)
        weights = {name: tensor for tensor, name in self.names.items() if tensor.recipe}
        resident = [*weights.values(), *self.peak[1]]
        check_fits(resident, self.target)
        launches = [
            Launch(name, code.tensors[: code.arguments], code.instructions) for code, name in self.launches.items()
        ]
        inputs = tuple(self.names.get(tensor) for tensor in block.parameters)
        peak = sum(tensor.bytes for tensor in resident)
        linked = Program(steps, tuple(launches), inputs, outputs, tuple(weights), len(self.codes), peak)
        preparation = Graph((), tuple(t.recipe for t in weights.values() if t.recipe))
        return Linked(linked, self.launches, preparation, self.handwritten)

    def _real(self, tensor: Tensor) -> Tensor:
        return self.aliases.get(tensor, tensor)

    def _name(self, tensor: Tensor) -> str:
        return self.names.setdefault(tensor, f"{'w' if tensor.recipe else 't'}{len(self.names)}")

    def _names(self, tensors: Iterable[Tensor]) -> tuple[str, ...]:
        return tuple(self._name(tensor) for tensor in tensors)

    def _note_peak(self, scratch: Sequence[Tensor]) -> None:
        total = sum(tensor.bytes for tensor in (*self.live, *scratch))
        if total > self.peak[0]:
            self.peak = total, (*self.live, *scratch)

    def _all_units(self, runs: Sequence[Run]) -> Iterator[list[Use]]:
        lives, places = lives_in(runs), range(0)
        for chain, group in itertools.groupby(runs, key=lambda run: run.strand and run.strand.chain):
            places = range(places.stop, places.stop + len(list(group)))
            if chain is not None:
                yield from (
                    unit for each in self.pairing.merged(runs, places, lives.homes) for unit in self._units(each)
                )
                continue
            for each in self.relays.among(runs, places, lives):
                yield from [self._relay_unit(each)] if isinstance(each, Relay) else self._units(Company([each]))

    def _relay_unit(self, relay: Relay) -> list[Use]:
        function, unit, bound = relay.function, list[Use](), dict[Buffer, Tensor]()
        if function not in self.items:
            self._measure(function, sum(code.overhead for code in relay.codes), function.time_ns)
        for run, code, ahead in zip(relay.runs, relay.codes, relay.ahead, strict=True):
            bound |= self._bound(run, code)
            unit += _fetches(ahead, bound, run)
        return [*unit, Use(function, tuple(bound[each] for each in function.operands), sources_of(relay.runs))]

    def _units(self, company: Company) -> Iterator[list[Use]]:
        """A pair, or each part of a kernel, after the loads of its weights. No launch ends between those."""
        runs = *company.hosts, *company.guests
        sources = sources_of(runs)
        instances = tuple(run.instance for run in runs if run.kernel.instances > 1)
        parts = self.functions[runs[0].kernel].parts
        if company.guests:
            hosts, guests = (tuple(self.functions[run.kernel].parts[0] for run in side) for side in company)
            parts = (self.weave(hosts, guests, self.target),)
        for function in parts:
            unit: list[Use] = []
            tensors: list[Tensor] = []
            for run, member in zip(runs, function.members, strict=True):
                bound = self._bound(run, self.codes[run.kernel])
                unit += _fetches(self.functions[run.kernel].ahead, bound, run)
                tensors += (bound[each] for each in member.operands)
            yield [*unit, Use(function, tuple(tensors), sources, instances=instances)]

    def _item(self, use: Use) -> Item:
        """A launch repeats another only if it calls the same instances."""
        identity = self.identities.setdefault((use.function, use.instances), len(self.identities))
        members = [self.items[member] for member in use.function.members]
        return Item(identity, sum(member.instructions for member in members), sum(member.time for member in members))

    def _bound(self, run: Run, code: KernelCode) -> dict[Buffer, Tensor]:
        for tensor, held in zip(run.tensors, run.kernel.operands, strict=True):
            if held.home:
                self.homes.held[tensor] = held
        self.homes.partly_written.update(run.tensors[store.operand] for store in run.kernel.stores if store.border)
        bound = {}
        for buffer, (operand, packing, fetched) in code.bindings.items():
            tensor = self._real(run.tensors[operand])
            if packing:
                tensor = self._packed(tensor, packing, buffer.size)
            elif fetched:
                tensor = Tensor(buffer.size, buffer.dtype, tensor.source, name=tensor.name)
            bound[buffer] = tensor
        check_addressable(bound.values())
        return bound

    def _packed(self, weight: Tensor, packing: Packing, size: int) -> Tensor:
        if (weight, packing) not in self.packed:
            self.packed[weight, packing] = replace(weight, size=size, recipe=_pack(weight, packing))
        return self.packed[weight, packing]

    def _block(self, block: Block, keep: Sequence[Tensor]) -> tuple[Step, ...]:
        groups: list[list[Use] | Control] = []
        for is_run, steps in itertools.groupby(block.steps, key=lambda step: isinstance(step, Run)):
            if is_run:
                units = list(self._all_units([run for run in steps if isinstance(run, Run)]))
                remaining = iter(units)
                counts = cut([self._item(unit[-1]) for unit in units], self.options.max_instructions)
                launches = [[use for unit in itertools.islice(remaining, count) for use in unit] for count in counts]
                for uses in self.homes.carry(launches):
                    groups.append(fetch_ahead(keep_weights(uses, self.target), self.target))
            else:
                for control in steps:
                    assert isinstance(control, Control)
                    groups.append(control)
                    self._alias_unchanged(control)
        touched = [self._touched(group) for group in groups]
        last = {tensor: place for place, tensors in enumerate(touched) for tensor in tensors}
        last |= dict.fromkeys(map(self._real, (*keep, *block.outputs)), len(groups))
        steps_out: list[Step] = []
        for place, group in enumerate(groups):
            if isinstance(group, Control):
                steps_out += self._control(group)
            else:
                steps_out.append(self._call(group, {tensor for tensor in touched[place] if last[tensor] > place}))
            steps_out += self._release([tensor for tensor in touched[place] if last[tensor] == place])
        return tuple(steps_out)

    def _alias_unchanged(self, control: Control) -> None:
        """A loop gives back the very tensor that it does not replace, and no launch may get one under two names."""
        if isinstance(control.op, ops.Repeat | ops.While):
            body = control.blocks[-1]
            for result, argument, before, after in zip(
                control.results, control.arguments, body.parameters, body.outputs, strict=True
            ):
                if before is after:
                    self.aliases[result] = self._real(argument)

    def _touched(self, group: list[Use] | Control) -> list[Tensor]:
        if isinstance(group, Control):
            return list(dict.fromkeys(self._real(t) for t in (*group.arguments, *group.results) if t.size))
        bound = (pair for use in group for pair in zip(use.tensors, use.function.operands, strict=True))
        return list(dict.fromkeys(tensor for tensor, operand in bound if operand.memory is Memory.HBM))

    def _release(self, tensors: Iterable[Tensor]) -> list[Step]:
        dead = [tensor for tensor in dict.fromkeys(tensors) if tensor in self.live and tensor.size]
        for tensor in dead:
            del self.live[tensor]
        return [Release(self._names(dead))] if dead else []

    def _call(self, uses: list[Use], needed_later: set[Tensor]) -> Call:
        wiring = wire(uses, self.live, needed_later, self.options.lnc, self.token)
        self._note_peak(wiring.allocated)
        self.live |= dict.fromkeys(wiring.results)
        name = self.launches.setdefault(wiring.code, f"launch_{len(self.launches)}")
        kernels = tuple(KernelCall(use.function.name, use.sources) for use in uses)
        return Call(name, self._names(wiring.arguments), self._names(wiring.results), kernels)

    def _bind(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Step]:
        pairs = [(self._real(a), self._real(b)) for a, b in zip(targets, sources, strict=True) if a.size]
        pairs = [(target, source) for target, source in pairs if target is not source]
        self.live |= dict.fromkeys(target for target, _ in pairs)
        return [Rename(self._names(a for a, _ in pairs), self._names(b for _, b in pairs))] if pairs else []

    def _inline(self, block: Block, arguments: Sequence[Tensor]) -> tuple[Step, ...]:
        """A block that only reads its parameters works on the arguments themselves."""
        self.aliases |= zip(block.parameters, map(self._real, arguments), strict=True)
        return self._block(block, keep=arguments)

    def _control(self, control: Control) -> list[Step]:
        op, arguments = control.op, [self._real(tensor) for tensor in control.arguments]
        if isinstance(op, ops.Custom):
            self.live |= dict.fromkeys(control.results)
            self._note_peak(())
            name = self.handwritten.setdefault(op.kernel, f"launch_own_{len(self.handwritten)}")
            kernels = (KernelCall(op.kernel.entry, (control.results[0].source,)),)
            return [Call(name, self._names(arguments), self._names(control.results), kernels)]
        if isinstance(op, ops.If):
            branches = []
            for block in control.blocks:
                steps = self._inline(block, arguments[1:])
                branches.append(
                    (
                        *steps,
                        *self._bind(control.results, block.outputs),
                        *self._release(map(self._real, block.outputs)),
                    )
                )
            return [program.If(self._name(arguments[0]), *branches)]
        body = control.blocks[-1]
        condition = self._inline(control.blocks[0], arguments) if isinstance(op, ops.While) else ()
        steps = self._inline(body, arguments)
        made = [tensor for tensor in map(self._real, body.outputs) if tensor not in arguments]
        steps = (*steps, *self._bind(arguments, body.outputs), *self._release(made))
        if isinstance(op, ops.Repeat):
            return [program.Repeat(op.count, steps), *self._bind(control.results, arguments)]
        predicate = self._real(control.blocks[0].outputs[0])
        loop = program.While(condition, self._name(predicate), steps)
        spent = [] if predicate in arguments else self._release([predicate])
        return [loop, *spent, *self._bind(control.results, arguments)]


def _fetches(ahead: Iterable[Function], bound: Mapping[Buffer, Tensor], run: Run) -> list[Use]:
    return [Use(step, tuple(bound[each] for each in step.operands), run.sources, is_fetch=True) for step in ahead]


def _pack(weight: Tensor, packing: Packing) -> Node:
    assert weight.recipe is not None
    offset, dims, tile, tiles_at, paired = packing
    with located(weight.source):
        node = build.strided(weight.recipe, [count for _, count in dims], [stride for stride, _ in dims], offset)
        if tile:
            none = [0] * node.rank
            node = build.pad(node, 0, none, [-node.shape[0] % tile, *none[1:]])
            node = build.move_axis(build.reshape(node, [node.shape[0] // tile, tile, *node.shape[1:]]), 0, tiles_at)
        if paired:
            runs = build.reshape(build.bitcast(node, DType.U8), [node.size // paired, paired])
            low, high = build.slice_axis(runs, 1, 0, paired // 2), build.slice_axis(runs, 1, paired // 2, paired)
            node = build.bitcast(build.or_(low, build.apply(ops.Fn.SHIFT_LEFT, high, 4)), weight.dtype)
        return build.reshape(node, [node.size])
