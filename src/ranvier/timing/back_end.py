"""What the vendor's back end changes in a program before it runs, as far as that is known."""

from dataclasses import replace

from ranvier.sim.trace import Access, Instruction, Loop, Storage, walk


def without_dead_zeroing(body: list[Instruction | Loop]) -> list[Instruction | Loop]:
    """Drops each `memset` of PSUM that the next use of its tile, a matmul, overwrites."""
    dead: set[Instruction | Loop] = set()
    zeroed: dict[Storage, Instruction] = {}
    for item in body:
        if isinstance(item, Loop):
            zeroed.clear()
            continue
        if zeroed:
            for access in item.reads + item.writes:
                memset = zeroed.pop(access.storage, None)
                if memset and item.options.get("accumulate") is False and _same(access, memset.writes[0]):
                    dead.add(memset)
        if item.op == "memset" and item.writes[0].storage.memory == "psum":
            zeroed[item.writes[0].storage] = item
    return [item for item in body if item not in dead] if dead else body


def _same(one: Access, other: Access) -> bool:
    return (one.offset, one.shape, one.strides, one.dtype) == (other.offset, other.shape, other.strides, other.dtype)


def sink_loads(body: list[Instruction | Loop]) -> list[Instruction | Loop]:
    """Moves each load of a read-only tensor to the next use of its tile, which frees room before any spill does."""
    written = {access.storage for instruction, _ in walk(body) for access in instruction.writes}
    moved: list[Instruction | Loop] = []
    waiting: dict[Storage, list[Instruction]] = {}
    for item in body:
        if isinstance(item, Loop):
            moved += [load for loads in waiting.values() for load in loads]
            waiting.clear()
        elif item.op == "dma_copy" and _is_plain_load(item, written):
            waiting.setdefault(item.writes[0].storage, []).append(item)
            continue
        else:
            loads = (load for access in item.reads + item.writes for load in waiting.pop(access.storage, ()))
            moved += [replace(load, position=item.position) for load in loads]
        moved.append(item)
    return moved + [load for loads in waiting.values() for load in loads]


def _is_plain_load(copy: Instruction, written: set[Storage]) -> bool:
    (tile,), (source,) = copy.outputs, copy.inputs
    assert isinstance(tile, Access)
    placed_freely = tile.storage.on_chip and tile.storage.address is None
    return placed_freely and not (source.storage.on_chip or source.storage in written or source.shift or tile.shift)
