"""Removes instructions from a module's entry computation, and leaves it valid."""

import copy
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from ranvier.frontends.hlo import schema
from ranvier.frontends.hlo.schema import Proto, local_id
from ranvier.frontends.hlo.values import DTYPES

_TUPLE = 13
LEAVES = ("parameter", "constant")


def entry_of(module: Proto) -> Proto:
    by_id = [computation for computation in module.computations if computation.id == module.entry_computation_id]
    return (by_id or module.computations)[-1]


def is_weight(instruction: Proto) -> bool:
    shape = instruction.shape
    return instruction.opcode == "constant" and (math.prod(shape.dimensions) > 1 or len(shape.tuple_shapes) > 0)


def resize(shape: Proto, extents: Sequence[int]) -> None:
    """Keeps the layout if the rank stays."""
    if len(extents) != len(shape.dimensions) or not shape.HasField("layout"):
        shape.layout.SetInParent()
        shape.layout.minor_to_major[:] = range(len(extents) - 1, -1, -1)
    shape.dimensions[:] = extents
    shape.is_dynamic_dimension[:] = [False] * len(extents)


def _in_order(computation: Proto) -> list[Proto]:
    """The live instructions, each side chain just before its first use, so that a run of them is a piece of model."""
    by_id = {local_id(instruction.id): instruction for instruction in computation.instructions}
    depths: dict[int, int] = {}
    for number, instruction in by_id.items():
        depths[number] = 1 + max([depths.get(local_id(i), 0) for i in instruction.operand_ids], default=0)
    order, seen = [], set()
    stack = [(local_id(computation.root_id), False)]
    while stack:
        number, expanded = stack.pop()
        if expanded:
            order.append(by_id[number])
        elif number not in seen:
            seen.add(number)
            operands = sorted(map(local_id, by_id[number].operand_ids), key=depths.__getitem__)
            stack += [(number, True), *((operand, False) for operand in operands)]
    return order


def tidied(module: Proto, entry: Proto | None = None) -> Proto:
    """A module of what `entry` needs, numbered afresh, with no schedule, aliasing or ordering constraints."""
    entry = entry or entry_of(module)
    by_id = {computation.id: computation for computation in module.computations}
    bodies, stack = {}, [entry]
    while stack:
        if (computation := stack.pop()).id not in bodies:
            live = _in_order(computation)
            used = {instruction.id for instruction in live}
            idle = [i for i in computation.instructions if i.opcode == "parameter" and i.id not in used]
            bodies[computation.id] = live if computation is entry else idle + live
            stack += [by_id[called] for instruction in live for called in instruction.called_computation_ids]

    result, ids = schema.Module(name=module.name or "reduced"), itertools.count(1)
    callees = [c for c in module.computations if c.id in bodies and c.id != entry.id]
    computation_ids = {computation.id: next(ids) for computation in (*callees, entry)}
    for computation in (*callees, entry):
        new = result.computations.add(name=computation.name, id=computation_ids[computation.id])
        renumbered: dict[int, int] = {}
        for instruction in bodies[computation.id]:
            new.instructions.append(instruction)
            added = new.instructions[-1]
            added.id = renumbered[local_id(instruction.id)] = next(ids)
            added.operand_ids[:] = [renumbered[local_id(operand)] for operand in instruction.operand_ids]
            added.called_computation_ids[:] = [computation_ids[called] for called in instruction.called_computation_ids]
            added.ClearField("control_predecessor_ids")
        _sign(new)
    result.entry_computation_id, result.entry_computation_name = new.id, new.name
    result.host_program_shape.CopyFrom(new.program_shape)
    if module.HasField("stack_frame_index"):
        result.stack_frame_index.CopyFrom(module.stack_frame_index)
    return result


def _sign(computation: Proto) -> None:
    """Makes the last instruction the root, and closes the gaps among the parameters' numbers."""
    parameters = [instruction for instruction in computation.instructions if instruction.opcode == "parameter"]
    for number, parameter in enumerate(sorted(parameters, key=lambda parameter: parameter.parameter_number)):
        parameter.parameter_number = number
        computation.program_shape.parameters.append(parameter.shape)
        computation.program_shape.parameter_names.append(parameter.name)
    computation.root_id = computation.instructions[-1].id
    computation.program_shape.result.CopyFrom(computation.instructions[-1].shape)


class _Editor:
    """Refills one computation of a copy of a tidied module."""

    def __init__(self, module: Proto, index: int = -1) -> None:
        self.module = copy.deepcopy(module)
        self.computation = self.module.computations[index]
        self.computation.ClearField("instructions")
        self.ids = itertools.count(module.computations[-1].instructions[-1].id + 1)
        self.names = {instruction.name for c in module.computations for instruction in c.instructions}

    def keep(self, instruction: Proto, operands: Iterable[Proto]) -> Proto:
        self.computation.instructions.append(instruction)
        kept = self.computation.instructions[-1]
        kept.operand_ids[:] = [operand.id for operand in operands]
        return kept

    def add(self, opcode: str, operands: Iterable[Proto], element_type: int, extents: Sequence[int]) -> Proto:
        number = next(number for number in self.ids if f"{opcode}.{number}" not in self.names)
        added = self.computation.instructions.add(name=f"{opcode}.{number}", opcode=opcode, id=number)
        added.operand_ids[:] = [operand.id for operand in operands]
        added.shape.element_type = element_type
        if element_type != _TUPLE:
            resize(added.shape, extents)
        return added

    def parameter(self, shape: Proto) -> Proto:
        added = self.add("parameter", (), _TUPLE, ())
        added.shape.CopyFrom(shape)
        added.parameter_number = added.id
        return added

    def tuple_of(self, elements: Sequence[Proto]) -> Proto:
        added = self.add("tuple", elements, _TUPLE, ())
        added.shape.tuple_shapes.extend(element.shape for element in elements)
        return added

    def ones(self, shape: Proto) -> Proto:
        if shape.element_type == _TUPLE:
            return self.tuple_of([self.ones(element) for element in shape.tuple_shapes])
        truth = self.add("constant", (), 1, ())
        truth.literal.shape.CopyFrom(truth.shape)
        truth.literal.preds.append(True)
        return self.adapted(truth, shape)

    def adapted(self, x: Proto, shape: Proto) -> Proto:
        """A value of that shape that depends on `x`."""

        def reshaped(x: Proto, extents: Sequence[int]) -> Proto:
            same = list(x.shape.dimensions) == list(extents)
            return x if same else self.add("reshape", [x], x.shape.element_type, extents)

        if x.shape.element_type != shape.element_type:
            x = self.add("convert", [x], shape.element_type, x.shape.dimensions)
        have, wanted = math.prod(x.shape.dimensions), math.prod(shape.dimensions)
        if have > (taken := wanted if have >= wanted else 1):
            x = self.add("slice", [reshaped(x, [have])], shape.element_type, [taken])
            x.slice_dimensions.add(start=0, limit=taken, stride=1)
        if taken == wanted:
            return reshaped(x, shape.dimensions)
        return self.add("broadcast", [reshaped(x, [])], shape.element_type, shape.dimensions)

    def finished(self, root: Proto) -> Proto:
        self.computation.root_id = root.id
        return tidied(self.module)


def removable(module: Proto) -> list[int]:
    """The ids of the entry's instructions that do something, in order."""
    instructions = entry_of(module).instructions
    return [
        i.id for i in instructions if i.opcode not in LEAVES and (i.opcode != "tuple" or i.id != instructions[-1].id)
    ]


def without(module: Proto, removed: Collection[int], *, bypass: bool) -> Proto | None:
    """A removed value becomes a parameter or, with `bypass`, a reshaping of what it was computed from.

    A value that loses all its users becomes an output.
    """
    *instructions, root = entry_of(module).instructions
    instructions += [root] if root.opcode != "tuple" else []
    by_id = {instruction.id: instruction for instruction in instructions}
    editor = _Editor(module)
    new: dict[int, Proto] = {}
    origins: dict[int, Proto] = {}
    """For a value that is computed, the latest kept array that it is or derives from."""
    unused: dict[int, Proto] = {}

    def value(number: int) -> Proto:
        if number not in new:
            old = by_id[number]
            if old.opcode == "tuple":
                new[number] = editor.tuple_of([value(operand) for operand in old.operand_ids])
            elif bypass and number in origins and _is_array(old):
                unused.pop(origins[number].id, None)
                new[number] = editor.adapted(origins[number], old.shape)
            else:
                new[number] = editor.parameter(old.shape)
        unused.pop(number, None)
        return new[number]

    gone = set(removed)
    for instruction in instructions:
        number = instruction.id
        if instruction.opcode == "get-tuple-element" and instruction.operand_ids[0] in gone:
            gone.add(number)
        if sources := [origins[operand] for operand in instruction.operand_ids if operand in origins]:
            origins[number] = max(sources, key=lambda source: (math.prod(source.shape.dimensions), source.id))
        if number not in gone:
            new[number] = editor.keep(instruction, [value(operand) for operand in instruction.operand_ids])
            if instruction.opcode not in LEAVES:
                unused[number] = new[number]
                origins |= {number: new[number]} if _is_array(instruction) else {}
    outputs = list(unused.values())
    if not outputs:
        return None
    return editor.finished(outputs[0] if len(outputs) == 1 else editor.tuple_of(outputs))


def _is_array(instruction: Proto) -> bool:
    return instruction.shape.element_type in DTYPES and 0 not in instruction.shape.dimensions


def without_weights(module: Proto, *, as_parameters: bool) -> Proto:
    """Each constant of several elements becomes all ones or, in the entry computation, a parameter."""
    for index in range(len(module.computations)):
        instructions = module.computations[index].instructions
        if any(map(is_weight, instructions)):
            editor, new = _Editor(module, index), {}
            is_entry = index == len(module.computations) - 1
            for old in instructions:
                if is_weight(old):
                    new[old.id] = (editor.parameter if as_parameters and is_entry else editor.ones)(old.shape)
                else:
                    new[old.id] = editor.keep(old, [new[operand] for operand in old.operand_ids])
            module = editor.finished(new[instructions[-1].id])
    return module
