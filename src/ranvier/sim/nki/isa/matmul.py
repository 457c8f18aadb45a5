"""The Tensor engine's instructions, and the rules for accumulating in PSUM."""

from typing import Any

from ranvier.sim import rules
from ranvier.sim.dtypes import FLOATS, Array
from ranvier.sim.faults import KernelError, here
from ranvier.sim.geometry import Region
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import engine, matmul_perf_mode
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Engine
from ranvier.sim.tracer import NkiInstruction, tracer
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PSUM_BANK_BYTES, PSUM_ELEMENTS_MAX, VECTOR_TRANSPOSE_MAX

_WIDE = frozenset({"float32", "tfloat32"})
_FLOAT8 = frozenset({"float8_e4m3", "float8_e4m3fn", "float8_e5m2"})
_NARROW = _FLOAT8 | {"bfloat16", "float16"}
_INPUT_TYPES = _WIDE | _NARROW
_WHOLE_ARRAY = (PARTITIONS, PARTITIONS)


def nc_matmul(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Any = (),
    tile_size: Any = (),
    perf_mode: Any = matmul_perf_mode.none,
    name: Any = None,
) -> NkiInstruction:
    rules.same_start(rules.tile("stationary", stationary), rules.tile("moving", moving))
    if not stationary.storage.memory == moving.storage.memory == "sbuf":
        rules.in_memory(("sbuf",), stationary=stationary, moving=moving)
    _check_input_types(stationary, moving)
    size = array_tile(tile_position, tile_size)
    double_row = rules.member(perf_mode, matmul_perf_mode) == "double_row"
    if double_row:
        _check_double_row(stationary, moving, size[1], is_transpose)
    check_sizes(dst, stationary, moving, size, 2 if double_row else 1, is_transpose)
    options = begin_product(dst, False if is_transpose and accumulate is None else accumulate, size, tile_position)
    options["is_transpose"] = is_transpose
    options["exact"] = is_transpose and tracer().generation >= 3
    options["double_row"] = double_row
    options["onezero"] = is_stationary_onezero or is_moving_onezero
    return tracer().record("nc_matmul", "tensor", (dst,), (stationary, moving), options)


def _check_input_types(stationary: NkiTensor, moving: NkiTensor) -> None:
    rules.has_dtype("stationary", stationary, _INPUT_TYPES)
    rules.has_dtype("moving", moving, _WIDE if stationary.dtype in _WIDE else _NARROW)
    if "float8_e4m3fn" in (types := (stationary.dtype, moving.dtype)):
        rules.needs_generation(4, "a matmul of float8_e4m3fn")
        if "float8_e4m3" in types:
            raise KernelError("nki-dtype", here("one matmul cannot take both float8_e4m3 and float8_e4m3fn"))


def check_sizes(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    size: tuple[int, int],
    pairs: int = 1,
    is_transpose: bool = False,
) -> None:
    """Check a product's destination, and that its operands fit that and a part of the array of this `size`."""
    rules.tensor("dst", dst)
    rules.in_memory(("psum",), dst=dst)
    target = tracer().target
    widest = target.matmul_moving_max
    if is_transpose:
        _check_transposed_type(dst, stationary)
    elif dst.dtype == "bfloat16" and target.generation >= 4:
        widest *= 2
    else:
        rules.has_dtype("dst", dst, ("float32", "bfloat16") if target.generation >= 4 else ("float32",))
    rules.tile("dst", dst, psum_max=max(widest, PSUM_ELEMENTS_MAX))
    depth, height, width = stationary.shape[0], stationary.free_size // pairs, moving.free_size // pairs
    if not (depth == moving.shape[0] <= size[0] and height <= size[1] and width <= widest):
        rules.within("the number of partitions of `stationary`", depth, 1, size[0])
        rules.within("the number of partitions of `moving`", moving.shape[0], depth, depth)
        rules.within("the free size of `stationary`", height, 1, size[1])
        rules.within("the free size of `moving`", width, 1, widest)
    if dst.shape[0] != height or dst.size != height * width:
        rules.sized("dst", dst, height, width)
    if target.matmul_moving_max == MATMUL_MOVING_MAX:
        _check_one_bank(dst)


def begin_product(dst: NkiTensor, accumulate: bool | None, size: tuple[int, int], position: Any) -> dict[str, Any]:
    """Note a matmul into `dst`, and give the options that every kind of matmul has."""
    adds, fresh = _note_sum(dst, accumulate)
    return {
        "accumulate": adds,
        "fresh": fresh,
        "tile_size": size,
        "tile_position": tuple(position or (0, 0)),
        "inferred": accumulate is None,
    }


def nc_transpose(dst: NkiTensor, data: NkiTensor, engine: Any = engine.unknown, name: Any = None) -> NkiInstruction:
    state = tracer()
    rules.tile("data", data)
    partitions, elements = data.shape[0], data.free_size
    rules.sized("dst", dst, elements, partitions)
    allowed: tuple[Engine, ...] = ("tensor", "vector") if dst.storage.memory == "psum" else ("vector", "tensor")
    chosen = rules.choose_engine(rules.member(engine, constants.engine), allowed)
    if chosen == "vector":
        rules.within("on the Vector engine, the longer side", max(partitions, elements), 1, VECTOR_TRANSPOSE_MAX)
        rules.same_dtype("data", data, dst)
    else:
        rules.in_memory(("sbuf",), " for the Tensor engine", data=data)
        rules.in_memory(("psum",), " for the Tensor engine", dst=dst)
        _check_transposed_type(dst, data)
        _check_one_bank(dst)
        _note_sum(dst, False)
        if data.dtype not in FLOATS:
            state.undocumented(f"how the Tensor engine, which multiplies only floats, transposes {data.dtype}")
    exact = chosen == "vector" or state.generation >= 3
    return state.record("nc_transpose", chosen, (dst,), (data,), {"exact": exact})


def _check_transposed_type(dst: NkiTensor, data: NkiTensor) -> None:
    state = tracer()
    if state.generation >= 3 or dst.dtype != "float32":
        rules.same_dtype("data", data, dst)
    if dst.dtype in _FLOAT8 and dst.free_size > 1 and dst.strides[-1] != 2:
        state.undocumented("an 8-bit transpose into adjacent bytes of PSUM; the engine writes 16-bit elements")


def array_tile(position: Any, size: Any) -> tuple[int, int]:
    if not position and not size:
        return _WHOLE_ARRAY
    if len(position or ()) != 2 or len(size or ()) != 2:
        raise KernelError("nki-operand", here("`tile_position` and `tile_size` come together, each as (row, column)"))
    sizes = tuple(size for size in (32, 64, 128) if size >= tracer().target.array_columns_min)
    for start, extent in zip(position, size, strict=True):
        if extent not in sizes:
            raise KernelError("nki-shape", here(f"`tile_size` is {tuple(size)}, but each must be one of {sizes}"))
        rules.multiple_of("a `tile_position`", start, extent)
        rules.within("a `tile_position`", start, 0, PARTITIONS - extent)
    return size[0], size[1]


def _check_double_row(stationary: NkiTensor, moving: NkiTensor, columns: int, is_transpose: bool) -> None:
    rules.needs_generation(3, "`double_row`")
    if columns != PARTITIONS or is_transpose:
        raise KernelError("nki-operand", here("`double_row` excludes column tiling and `is_transpose`"))
    for role, operand in (("stationary", stationary), ("moving", moving)):
        rules.has_dtype(role, operand, _FLOAT8)
        rules.within(f"with `double_row`, axis 1 of `{role}`", operand.shape[1], 2, 2)


def _check_one_bank(dst: NkiTensor) -> None:
    storage = dst.storage
    if dst.shift or (storage.row_bytes <= PSUM_BANK_BYTES and not storage.address):
        return
    base = storage.address[1] if storage.address else 0
    _, _, start, end = dst.bounds()
    if (base + start) // PSUM_BANK_BYTES != (base + end - 1) // PSUM_BANK_BYTES:
        span = f"bytes {base + start} to {base + end - 1}"
        raise KernelError("nki-memory", here(f"`dst` spans {span}, but must lie in one {PSUM_BANK_BYTES}-byte bank"))


def _note_sum(dst: NkiTensor, accumulate: bool | None) -> tuple[bool, Array | None]:
    """Whether the matmul adds to `dst`, and which of its elements start from zero all the same."""
    state = tracer()
    region, scope = state.sums.get(dst.storage) or (Region(dst.storage.shape[0]), state.scope)
    state.sums[dst.storage] = region, state.scope
    if accumulate is None and not region.meets(dst):
        accumulate = False
        if state.outlives_loop(dst.storage):
            state.undocumented("what `accumulate=None` means on a later pass of a device loop")
    if accumulate is not None and not accumulate:
        region.add(dst)
        return False, None
    if scope is not state.scope:
        state.undocumented("accumulating in PSUM across the edge of a device loop")
    if region.covers(dst):
        return True, None
    if accumulate:
        raise KernelError(
            "nki-accumulate",
            here("`accumulate=True` adds to PSUM that no matmul wrote last; begin with `accumulate=False`"),
        )
    fresh = ~region.members(dst)
    region.add(dst)
    return True, fresh
