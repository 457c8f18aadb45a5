"""How long an instruction holds its engine: the one set of formulas, for the planners, the machine IR and the profile.

Each takes a small description of the instruction, in which operations and types have their NKI names. The times are
those of work that follows other work without a pause. Waiting is the business of `ranvier.timing`.
"""

from math import ceil
from typing import NamedTuple

from ranvier.target.chips import DMA_ENGINES, GPSIMD_CORE_PARTITIONS, PARTITIONS, PARTITIONS_PER_DMA_ENGINE, Target

# From the vendor's architecture guides and instruction reference.
ISSUE_CYCLES = 64
"""The least time between the starts of two instructions on one engine."""
SHORT_ELEMENTS = 128
SHORT_CYCLES = 100
"""What an instruction pays on trn1 for having far fewer than `SHORT_ELEMENTS`. It fades to nothing at that size."""
GPSIMD_START_CYCLES = 150
DYNAMIC_COPY_CYCLES = 600
"""The least that an on-chip access with a run-time offset takes."""
FP32_MATMUL_PASSES = 4
WIDE_STRIDE_BYTES = 16
DMA_TRANSPOSE_COLUMNS = 16
"""A transposing transfer writes this many elements of each partition at a time."""

# Measured on trn2.
GPSIMD_POWER_CYCLES = 199
GPSIMD_ELEMENT_CYCLES = 4
"""For `tensor_tensor` and `tensor_copy`."""
PSUM_SUMS_MAX = 8192
DEEP_SUM_NS = 600
"""What each matmul pays after the first `PSUM_SUMS_MAX` into one PSUM tile that nothing reads meanwhile."""

_HALF_WIDTH = ("bfloat16", "float16")
_CYCLES_PER_ELEMENT = {"tensor_tensor_scan": 2.0, "bn_aggr": 13 / 3, "exponential": 0.25, "quantize_mx": 0.25}


class Tile(NamedTuple):
    """A result or an input that an engine streams through. Columns of one number for each partition do not count."""

    dtype: str
    in_psum: bool = False
    stride_bytes: int = 0
    """As `stride_bytes` gives it."""


class Stream(NamedTuple):
    """An instruction of Vector, Scalar or GpSimd."""

    op: str
    engine: str
    elements: int
    """In each partition, of the largest tile."""
    tiles: tuple[Tile, ...]
    """The result, and then the inputs."""
    operators: tuple[str, ...] = ()
    """For `memset`, "zero" if that is the value."""
    reads_out: bool = False
    """Whether it also writes a running sum or maximum."""
    partitions: int = PARTITIONS
    dynamic: bool = False
    reads_column: bool = False
    """Whether a scale, a bias, an operand or a scan's first value is a tile of one number for each partition."""


class Product(NamedTuple):
    """A matmul of `depth` x `rows` stationary by `depth` x `columns` moving elements.

    A transpose has its input's partitions as both `depth` and `columns`.
    """

    depth: int
    rows: int
    columns: int
    fp32: bool = False
    transpose: bool = False
    onezero: bool = False


class Transfer(NamedTuple):
    """A DMA. Within HBM it has no `partitions`, and `runs` counts all of them."""

    partitions: int
    runs: float
    """Contiguous runs for each partition."""
    run_bytes: int
    reads_hbm: bool = True
    writes_hbm: bool = False


class Turn(NamedTuple):
    """A transposing DMA, by its result."""

    partitions: int
    elements: int
    item_bytes: int
    hbm_run_bytes: int = 0
    """The source's contiguous runs, or 0 if it is in SBUF."""


class Occupancy(NamedTuple):
    """How long a transfer holds the busiest of its DMA engines, and the HBM stack."""

    engine_ns: float
    hbm_ns: float

    def ns(self, cores: int = 1) -> float:
        """Its time when `cores` do the like at once."""
        return max(self.engine_ns, cores * self.hbm_ns)


def stride_bytes(stride: int, item_bytes: int) -> int:
    """0 for contiguous elements, and otherwise the innermost stride. A broadcast is neither contiguous nor wide."""
    return 0 if stride == 1 else max(1, abs(stride) * item_bytes)


def product_ns(product: Product, target: Target) -> float:
    costs = target.costs
    cycles: float = max(ISSUE_CYCLES, product.columns)
    if product.transpose:
        cycles *= target.fp32_transpose_passes if product.fp32 else 1
    elif product.fp32:
        cycles *= costs.matmul_column_cycles * FP32_MATMUL_PASSES / (2 if product.onezero else 1)
    else:
        empty = 1 - product.depth * product.rows / PARTITIONS**2
        cycles *= costs.matmul_column_cycles * (1 + costs.sparse_array_slowdown * empty**2)
    return (costs.matmul_start_cycles + cycles) / target.tensor_ghz


def stream_ns(stream: Stream, target: Target) -> float:
    if stream.engine == "gpsimd":
        return (GPSIMD_START_CYCLES + stream.elements * _gpsimd_passes(stream)) / target.gpsimd_ghz
    costs = target.costs
    cycles = stream.elements * _passes(stream, target)
    if stream.engine == "scalar":
        start = costs.scalar_copy_start_cycles if stream.op == "tensor_copy" else costs.scalar_start_cycles
        start += costs.scalar_column_cycles if stream.reads_column else 0
        ghz, readout_ns = target.scalar_ghz, costs.scalar_readout_ns
        if target.fast_scalar_modes and all(tile.dtype in _HALF_WIDTH for tile in stream.tiles):
            cycles /= min(2, _speedup(stream))
    else:
        in_psum = any(tile.in_psum for tile in stream.tiles)
        start = costs.vector_psum_start_cycles if in_psum else costs.vector_start_cycles
        start += costs.vector_column_cycles if stream.reads_column else 0
        ghz, readout_ns = target.vector_ghz, costs.vector_readout_ns
        cycles /= _speedup(stream) if target.fast_vector_modes else 1
        if target.two_vector_inputs and stream.op in ("tensor_tensor", "scalar_tensor_tensor"):
            cycles = min(cycles, stream.elements)
    if any(tile.stride_bytes >= WIDE_STRIDE_BYTES for tile in stream.tiles):
        cycles *= 2
    if stream.dynamic:
        cycles = max(cycles, DYNAMIC_COPY_CYCLES)
    if target.short_instructions_overlap:
        cycles = max(ISSUE_CYCLES, start + cycles)
    else:
        cycles = max(ISSUE_CYCLES, cycles) + max(start, SHORT_CYCLES * (1 - stream.elements / SHORT_ELEMENTS))
    return cycles / ghz + (readout_ns if stream.reads_out else 0)


def latency_ns(engine: str, target: Target) -> float:
    """From the end of an instruction until one that needs its result can start."""
    if engine == "tensor":
        return target.costs.tensor_latency_ns
    return target.costs.latency_cycles / (target.vector_ghz if engine == "vector" else target.scalar_ghz)


def transfer_occupancy(transfer: Transfer, target: Target) -> Occupancy:
    """Each DMA engine serves its own few partitions in turn. A copy within HBM is taken to be spread over them all."""
    partitions, runs, run_bytes, reads_hbm, writes_hbm = transfer
    served = min(partitions, PARTITIONS_PER_DMA_ENGINE) or 1 / DMA_ENGINES
    run_ns = max(target.costs.dma_run_ns, run_bytes / target.dma_engine_bytes_per_ns)
    gap_bytes = min(run_bytes, target.costs.hbm_read_gap_bytes)
    hbm_bytes = (run_bytes + gap_bytes if reads_hbm else 0) + (run_bytes if writes_hbm else 0)
    return Occupancy(served * runs * run_ns, (partitions or 1) * runs * hbm_bytes / target.hbm_bytes_per_ns)


def turn_occupancy(turn: Turn, target: Target) -> Occupancy:
    costs = target.costs
    share = costs.dma_transpose_share_hbm if turn.hbm_run_bytes else costs.dma_transpose_share_sbuf
    row_bytes = ceil(turn.elements / DMA_TRANSPOSE_COLUMNS) * DMA_TRANSPOSE_COLUMNS * turn.item_bytes
    engine_ns = min(turn.partitions, PARTITIONS_PER_DMA_ENGINE) * row_bytes / share / target.dma_engine_bytes_per_ns
    if not turn.hbm_run_bytes:
        return Occupancy(engine_ns, 0.0)
    runs = turn.elements * turn.item_bytes / turn.hbm_run_bytes
    return Occupancy(engine_ns, transfer_occupancy(Transfer(turn.partitions, runs, turn.hbm_run_bytes), target).hbm_ns)


def issuer(mode: str = "unknown", engine: str = "unknown", *, transposing: bool = False) -> str:
    """The engine that issues a transfer with this `dge_mode` and `engine`. One that gathers or scatters is `swdge`."""
    if mode == "swdge" or (mode == "unknown" and not transposing):
        return "gpsimd"
    return "scalar" if engine == "scalar" else "sync"


def issue_ns(
    engine: str, target: Target, *, dynamic: bool = False, indexed_rows: int = 0, runs: float = PARTITIONS
) -> float:
    """How long `engine` spends on a transfer's descriptors. For Scalar it is the time of its descriptor generator.

    `runs` counts the contiguous runs of all partitions.
    """
    costs = target.costs
    if engine != "gpsimd":
        return target.dma_issue_ns
    if dynamic or indexed_rows:
        return costs.dynamic_issue_ns + indexed_rows * costs.indexed_row_ns
    return costs.software_issue_ns + runs * costs.software_run_ns


def after_issue_ns(issue_ns: float, target: Target) -> float:
    """From the end of a transfer's issue to its first byte. A quick issue does not bring the data sooner."""
    return target.dma_latency_ns - min(issue_ns, target.dma_issue_ns)


def sequencer_ns(target: Target) -> float:
    """An instruction that streams nothing: one on registers, or Scalar's trigger of a transfer."""
    return ISSUE_CYCLES / target.scalar_ghz


def _all_bf16(tiles: tuple[Tile, ...]) -> bool:
    return all(tile.dtype == "bfloat16" for tile in tiles)


def _passes(stream: Stream, target: Target) -> float:
    """Cycles for each element on Vector or Scalar, before any fast mode."""
    tiles, inputs = stream.tiles, stream.tiles[1:]
    one_port = len(inputs) > 1 and not any(tile.in_psum for tile in inputs)
    match stream.op:
        case "tensor_tensor":
            simple = stream.operators[0] in ("add", "subtract", "multiply")
            packed = simple and _all_bf16(tiles) and not any(tile.stride_bytes for tile in inputs)
            return 2 if one_port and not packed else 1
        case "scalar_tensor_tensor":
            packed = stream.operators == ("subtract", "multiply") and _all_bf16(inputs) and stream.elements % 2 == 0
            return 2 if one_port and not packed else 1
        case "tensor_copy_predicated" | "select_reduce":
            return 2 if one_port else 1
        case "tensor_reduce":
            return 0.5 if stream.operators[0] in ("add", "maximum") and _all_bf16(tiles) else 1
        case "memset":
            return (
                0.5 if stream.operators == ("zero",) and tiles[0].dtype in _HALF_WIDTH else target.costs.memset_cycles
            )
        case "reciprocal":
            return target.costs.reciprocal_cycles
    return _CYCLES_PER_ELEMENT.get(stream.op, 1)


def _speedup(stream: Stream) -> int:
    """Vector's automatic 2x and 4x modes."""
    narrow = all(tile.dtype in _HALF_WIDTH for tile in stream.tiles)
    in_psum = sum(tile.in_psum for tile in stream.tiles)
    if stream.op in ("tensor_copy", "tensor_scalar"):
        contiguous = not any(tile.stride_bytes for tile in stream.tiles)
        if not in_psum:
            return (2 if narrow else 1) * (2 if contiguous else 1)
        return 2 if narrow and contiguous and in_psum == 1 else 1
    return 2 if stream.op == "tensor_tensor" and narrow and not in_psum else 1


def _gpsimd_passes(stream: Stream) -> float:
    match stream.op:
        case "tensor_tensor" | "tensor_copy":
            return GPSIMD_POWER_CYCLES if stream.operators == ("power",) else GPSIMD_ELEMENT_CYCLES
        case "tensor_scalar":
            return 4 if stream.operators[0] == "rsqrt" else 1
        case "tensor_partition_reduce" | "nc_n_gather" | "local_gather":  # Assumed: an element a cycle on each core.
            return stream.partitions * GPSIMD_CORE_PARTITIONS / PARTITIONS
        case "topk":
            return 4 * GPSIMD_CORE_PARTITIONS
    return 1
