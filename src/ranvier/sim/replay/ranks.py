"""Collectives between simulated ranks, which are processes that `torch.distributed` connects.

Every rank sends its part to every other and computes its own result, so ranks that disagree are told so instead of
hanging, and sums are taken in the order of the group's ranks.
"""

import os
import sys
from datetime import timedelta
from functools import cache, reduce
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ranvier.sim.dtypes import Array
from ranvier.sim.replay.alerts import Fault
from ranvier.sim.replay.convert import store, widen
from ranvier.sim.replay.functions import UFUNCS
from ranvier.sim.replay.ledger import Place
from ranvier.sim.replay.threads import own_rank
from ranvier.sim.replay.transfers import Transfers
from ranvier.sim.tensor import make_view
from ranvier.sim.trace import Instruction, Register

TIMEOUT_VARIABLE = "RANVIER_COLLECTIVE_TIMEOUT"
TIMEOUT_SECONDS = 300


class _Message(NamedTuple):
    description: str
    tensors: list[Array]


def communicate(instructions: list[Instruction], memories: list[Transfers]) -> None:
    """Run a collective that each core has reached. On shared HBM it runs once, as a barrier for its tensors."""
    first = instructions[0]
    if first.op.endswith("rank_id"):
        for instruction, memory in zip(instructions, memories, strict=True):
            register = instruction.outputs[0]
            assert isinstance(register, Register)
            memory.registers[register] = _rank_in_turn(instruction)
        return
    tensors = first.reads + first.writes
    same = _addresses(first) == _addresses(instructions[-1])
    for instruction, memory in list(zip(instructions, memories, strict=True))[: 1 if same else None]:
        for access in tensors:
            memory.ledger.settle(access.storage)
        _run(instruction, memory)
        for access in tensors:
            memory.ledger.settle(access.storage)


def _addresses(instruction: Instruction) -> list[tuple[object, ...]]:
    return [(each.storage, each.offset, each.shape) for each in instruction.reads + instruction.writes]


def _run(instruction: Instruction, memory: Transfers) -> None:
    tensors = []
    for access in instruction.inputs:
        values, marks = memory.fetch(instruction, Place(memory.static(instruction, access)))
        if not instruction.op.endswith("_v"):
            memory.poison.escape(marks, instruction.site, "sent to other ranks")
        tensors.append(np.array(values))
    types = ", ".join(f"{access.dtype}{list(access.shape)}" for access in instruction.inputs)
    messages = _exchange(_Message(f"{instruction.op}({types}) with {dict(instruction.options)}", tensors))
    rank, options = _identity()[0], instruction.options
    for other, message in enumerate(messages):
        if message.description != messages[rank].description:
            disagreement = f"rank {rank} runs {messages[rank].description}, but rank {other} runs {message.description}"
            raise Fault("nki-collective", disagreement)
    group = _group(options["groups"], len(messages)) if "groups" in options else ()
    if instruction.op.endswith("_v"):
        _deliver_ragged(instruction, memory, [messages[member].tensors for member in group], group.index(rank))
        return
    for index, dst in enumerate(instruction.writes):
        result = _result(instruction, [message.tensors for message in messages], index, group)
        if result is not None:
            memory.deliver(instruction, Place(memory.static(instruction, dst)), result, None)


def _result(instruction: Instruction, sent: list[list[Array]], index: int, group: tuple[int, ...]) -> Array | None:
    rank, options = _identity()[0], instruction.options
    if instruction.op == "collective_permute":
        sources = [source for source, target in options["pairs"] if target == rank]
        _check_ranks(max(map(max, options["pairs"])), len(sent))
        return sent[sources[0]][0] if sources else None
    place, parts = group.index(rank), [sent[member][index] for member in group]
    match instruction.op:
        case "all_reduce":
            return combine(options["op"], parts)
        case "all_gather":
            return np.concatenate(parts, options["collective_dim"])
        case "reduce_scatter":
            return np.split(combine(options["op"], parts), len(group))[place]
        case "all_to_all":
            return np.concatenate([np.split(part, len(group))[place] for part in parts])
        case "collective_permute_implicit":
            return parts[place - 1]
    previous = sent[group[place - 1]]
    return combine(options["op"], [previous[index], previous[index + len(previous) // 2]])


def combine(op: str, parts: list[Array]) -> Array:
    """The DMA engines do a collective's arithmetic, and they compute in float32."""
    result = np.empty_like(parts[0])
    store(result, reduce(UFUNCS[op], map(widen, parts)))
    return result


def _deliver_ragged(instruction: Instruction, memory: Transfers, sent: list[list[Array]], place: int) -> None:
    dst, *counts_row = instruction.writes
    slot = dst.size // len(sent)
    counts = []
    for sender, (data, metadata) in enumerate(sent):
        column = place if instruction.op == "all_to_all_v" else 0
        count, start = (int(each) for each in metadata.reshape(-1, len(sent))[:2, column])
        if count > slot or start + count > data.size:
            raise Fault("nki-bounds", f"{count} elements from {start} of {data.size} do not fit a slot of {slot}")
        counts.append(count)
        if count:
            window = make_view(dst.storage, dst.dtype, (count,), (1,), dst.offset + sender * slot)
            memory.deliver(instruction, Place(window), data.reshape(-1)[start : start + count], None)
    for row in counts_row:
        memory.deliver(instruction, Place(row), np.array(counts, np.uint32).reshape(row.shape), None)


def _rank_in_turn(instruction: Instruction) -> int:
    rank, world = _identity()
    if instruction.op == "rank_id":
        return rank
    group = _group(instruction.options["groups"], world)
    turn: int = instruction.options["iteration_id"]
    return group[(group.index(rank) - turn) % len(group)]


def _group(groups: tuple[tuple[int, ...], ...], world: int) -> tuple[int, ...]:
    _check_ranks(max(map(max, groups)), world)
    rank = _identity()[0]
    group = next((group for group in groups if rank in group), None)
    if group is None:
        raise Fault("nki-collective", f"rank {rank} is in none of the groups {groups}")
    return group


def _check_ranks(highest: int, world: int) -> None:
    if highest >= world:
        start = f"start them with `torchrun --nproc-per-node {highest + 1}`"
        raise Fault("nki-collective", f"this needs {highest + 1} ranks, and there are {world}; {start}")


def _distributed() -> Any:
    """`torch.distributed`, if this process is one of several ranks."""
    module = sys.modules.get("torch.distributed")
    if module is not None and module.is_initialized():
        return module
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None
    module = import_module("torch.distributed")
    module.init_process_group("gloo", timeout=_timeout())
    return module


def _timeout() -> timedelta:
    return timedelta(seconds=float(os.environ.get(TIMEOUT_VARIABLE, TIMEOUT_SECONDS)))


def _identity() -> tuple[int, int]:
    """This rank, and how many there are."""
    if thread := own_rank.get():
        return thread.number, len(thread.messages)
    module = _distributed()
    return (module.get_rank(), module.get_world_size()) if module else (0, 1)


@cache
def _channel(world: object) -> Any:
    """A group of our own beside `world`, so that our time limit holds and the program's own traffic stays apart."""
    return _distributed().new_group(backend="gloo", timeout=_timeout())


def _exchange(message: _Message) -> list[_Message]:
    if thread := own_rank.get():
        return thread.exchange(message)
    try:
        module = _distributed()
        if module is None:
            return [message]
        messages = [message] * module.get_world_size()
        module.all_gather_object(messages, message, group=_channel(module.group.WORLD))
    except RuntimeError as error:
        limit = f"{_timeout().total_seconds():g} s, which {TIMEOUT_VARIABLE} sets"
        raise Fault("nki-collective", f"another rank has died, or has not come within {limit} ({error})") from None
    return messages
