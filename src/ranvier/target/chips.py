"""The sizes, speeds and capabilities of each chip. Figures are per physical NeuronCore."""

import math
from dataclasses import dataclass, replace

PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
BN_STATS_MAX = 512
MATMUL_MOVING_MAX = 512
"""The float32 results that fill one PSUM bank. Every chip takes a matmul of this width."""
QUADRANT = 32
"""An engine's operand starts on a multiple of this many partitions, or of its own height."""
MX_PACKING = 4
MX_GROUP_PARTITIONS = 8
"""MX data has four elements in a word, and a word on each of this many partitions shares one scale."""
MX_SCALES_PER_QUADRANT = QUADRANT // MX_GROUP_PARTITIONS
VECTOR_TRANSPOSE_MAX = 32
PATTERN_FREE_DIMS = 3
PATTERN_STRIDE_MAX = 32767
PATTERN_COUNT_MAX = 65535
PSUM_ELEMENTS_MAX = 4096
GPSIMD_CORE_PARTITIONS = 16
DMA_ENGINES = 16
PARTITIONS_PER_DMA_ENGINE = PARTITIONS // DMA_ENGINES


@dataclass(frozen=True, slots=True)
class Costs:
    """What the formulas of `cycles` and `overheads` need. docs/timing.md gives the source of each figure."""

    matmul_start_cycles: float
    matmul_column_cycles: float
    sparse_array_slowdown: float
    """How much longer a matmul of narrow floats takes if it leaves the whole array empty."""
    tensor_latency_ns: float
    """From the end of a matmul until another engine can use its result."""
    tensor_idle_ns: float
    tensor_warming_ns: float
    """After a pause longer than `tensor_idle_ns`, Tensor runs at half its rate for this long."""
    tensor_window_ns: float
    """It does so too whenever it was idle for more than half of a window this long."""
    vector_start_cycles: float
    vector_psum_start_cycles: float
    scalar_start_cycles: float
    scalar_copy_start_cycles: float
    """For `tensor_copy`, which is an instruction of its own and no activation."""
    vector_column_cycles: float
    scalar_column_cycles: float
    """What an instruction pays for taking a number for each partition from a tile, in place of a constant."""
    vector_readout_ns: float
    scalar_readout_ns: float
    """Reading out a running sum or maximum."""
    reciprocal_cycles: float
    memset_cycles: float
    """These two are for each element."""
    hbm_read_gap_bytes: float
    """Each contiguous run that is read from HBM holds it as long as this many more bytes, or twice its own."""
    software_issue_ns: float
    software_run_ns: float
    """What GpSimd spends on issuing a transfer, and on the descriptor of each of its contiguous runs."""
    trigger_ns: float
    """What Sync spends on a transfer whose descriptors the host has prepared: one with `dge_mode.none`."""
    loop_entry_ns: float
    loop_trip_ns: float
    to_device_bytes_per_ns: float
    to_host_bytes_per_ns: float
    host_wait_ns: float
    """What the host pays for waiting on the device, beyond the launches' own time."""
    collective_ns: tuple[tuple[int, float], ...]
    """By the number of ranks, as are the next two: a small all-reduce."""
    all_reduce_bytes_per_ns: tuple[tuple[int, float], ...]
    ranks_barrier_ns: tuple[tuple[int, float], ...]
    """The runtime's barrier before a launch that holds a collective."""

    latency_cycles: float = 100
    """From the end of an instruction of Vector, Scalar or GpSimd until any other can use its result."""
    table_load_ns: float = 1283
    dma_run_ns: float = 11
    """The least that a DMA engine spends on a contiguous run."""
    dma_transpose_share_hbm: float = 0.9
    dma_transpose_share_sbuf: float = 0.68
    """The throughput of a transposing transfer, as a share of a copy's, by where it reads."""
    dynamic_issue_ns: float = 1000
    indexed_row_ns: float = 5
    """GpSimd's time for a transfer with a run-time offset, and for each row that it gathers or scatters."""
    gpsimd_exchange_ns: float = 600
    gpsimd_dma_bytes_per_ns: float = 153
    exchange_handshake_ns: float = 400
    """What the cores spend on meeting before an exchange by the ordinary DMA."""
    core_barrier_ns: float = 2000
    second_core_ns: float = 7000
    """What a launch pays for starting and ending two cores together."""
    permute_ns: float = 18_000
    collective_in_sbuf_ns: float = 1000
    """What a collective pays for each rank if its buffers are in SBUF."""
    host_copy_ns: float = 7000
    """The fixed time of a copy between host and device."""


@dataclass(frozen=True, eq=False, slots=True)
class Target:
    """Compared by identity: the planners' caches are keyed by a target, and hashing one shows in compile time."""

    name: str
    generation: int
    """The NeuronCore's version, for the simulator and for reports. A pass asks for a capability instead."""
    logical_core_sizes: tuple[int, ...]
    sbuf_bytes: int
    """Usable bytes in each partition."""
    hbm_bytes: int
    """One HBM stack, less what the runtime keeps for microcode."""
    tensor_ghz: float
    vector_ghz: float
    scalar_ghz: float
    gpsimd_ghz: float
    dma_engine_bytes_per_ns: float
    hbm_bytes_per_ns: float
    """The bandwidth that one HBM stack reaches, which the cores of a logical core share."""
    dma_issue_ns: float
    """The least time between the starts of two transfers that Sync or Scalar issues."""
    launch_ns: float
    """The device's fixed time for each launch on one core."""
    costs: Costs

    exact_tensor_transpose: bool
    """A Tensor transpose moves bits, and lands in its input's type.

    Otherwise it is a product with the identity: it lands in float32, and spreads Inf and NaN.
    """
    scalar_copies: bool
    """Scalar runs `tensor_copy` and `tensor_scalar`, and not activations alone."""
    constant_activation_bias: bool
    """An activation's bias may be a number. Otherwise it is a tile."""
    copy_takes_tile_bias: bool
    """`activation(op=copy)` may have a tile as its bias. Otherwise the bias is refused, or silently dropped."""
    psum_holds_several_sums: bool
    """Parts of one PSUM tensor may each accumulate a sum. Otherwise all but the last lose their first term."""
    integer_tensor_scalar_multiply: bool
    """`tensor_scalar` multiplies int32 data. Otherwise the vendor's compiler refuses it."""
    gpsimd_rsqrt: bool
    """Whether devices are known to run `rsqrt` on GpSimd."""
    hardware_dge: bool
    """A transfer may name `dge_mode.hwdge`, and be issued by Sync or Scalar."""
    dma_transpose: bool
    sendrecv: bool
    """The two cores of a logical core exchange SBUF tiles."""
    range_select: bool
    double_row: bool
    """A matmul of fp8 operands may sum over 256 rows at once."""
    fast_vector_modes: bool
    """Vector runs some instructions on 16-bit floats at two or four times the speed."""
    two_vector_inputs: bool
    """Vector's arithmetic reads two tiles in SBUF at once. Otherwise they take turns, unless both are bfloat16."""
    short_instructions_overlap: bool
    """A short instruction of Vector or Scalar starts within the issue interval. Otherwise it pays a fixed time more."""
    separate_ports: bool
    """Vector has ports of its own. Otherwise it takes turns with GpSimd at SBUF, and with Scalar at PSUM."""
    fp32_transpose_passes: int
    array_columns_min: int
    """The side of the smallest part of the Tensor engine's array that runs a matmul of its own."""

    matmul_moving_max: int = MATMUL_MOVING_MAX
    """The most columns of a matmul into float32. One that is wider than a PSUM bank runs on through the next."""
    fast_scalar_modes: bool = False
    """Scalar runs `tensor_copy` and `tensor_scalar` on 16-bit floats at twice the speed."""
    microscaling: bool = False
    """A matmul may sum over 512 rows of MX data at once."""
    calibrated: bool = True
    """Its costs have been held against times that were measured on such a chip."""
    dma_latency_ns: float = 1300
    """From a transfer's issue to its first byte. It includes `dma_issue_ns`."""

    @property
    def dma_min_run_bytes(self) -> int:
        """Reading a shorter run from HBM spends more on the run than on its bytes."""
        return round(max(self.costs.hbm_read_gap_bytes, self.costs.dma_run_ns * self.dma_engine_bytes_per_ns))


_RUNTIME_BYTES = 96_000_000
_TRN1 = Target(
    name="trn1",
    generation=2,
    logical_core_sizes=(1,),
    sbuf_bytes=180_224,
    hbm_bytes=16 * 2**30 - _RUNTIME_BYTES,
    tensor_ghz=2.8,
    vector_ghz=1.12,
    scalar_ghz=1.4,
    gpsimd_ghz=1.4,
    dma_engine_bytes_per_ns=17,
    hbm_bytes_per_ns=410,
    dma_issue_ns=730,
    launch_ns=11_500,
    costs=Costs(
        matmul_start_cycles=0,
        matmul_column_cycles=1.17,
        sparse_array_slowdown=0.8,
        tensor_latency_ns=100,
        tensor_idle_ns=math.inf,
        tensor_warming_ns=0,
        tensor_window_ns=0,
        vector_start_cycles=45,
        vector_psum_start_cycles=45,
        scalar_start_cycles=21,
        scalar_copy_start_cycles=21,
        vector_column_cycles=0,
        scalar_column_cycles=0,
        vector_readout_ns=57,
        scalar_readout_ns=70,
        reciprocal_cycles=8,
        memset_cycles=1,
        hbm_read_gap_bytes=290,
        software_issue_ns=730,
        software_run_ns=0,
        trigger_ns=730,
        loop_entry_ns=25_000,
        loop_trip_ns=1400,
        to_device_bytes_per_ns=13.7,
        to_host_bytes_per_ns=1.5,
        host_wait_ns=75_000,
        collective_ns=((2, 8500), (32, 23_000)),
        all_reduce_bytes_per_ns=((2, 54), (32, 14.8)),
        ranks_barrier_ns=((2, 0.26e6), (8, 2.5e6), (16, 3.8e6), (32, 5.1e6)),
    ),
    exact_tensor_transpose=False,
    scalar_copies=False,
    constant_activation_bias=False,
    copy_takes_tile_bias=False,
    psum_holds_several_sums=False,
    integer_tensor_scalar_multiply=False,
    gpsimd_rsqrt=False,
    hardware_dge=False,
    dma_transpose=False,
    sendrecv=False,
    range_select=False,
    double_row=False,
    fast_vector_modes=False,
    two_vector_inputs=False,
    short_instructions_overlap=False,
    separate_ports=False,
    fp32_transpose_passes=4,
    array_columns_min=64,
)
_TRN2 = Target(
    name="trn2",
    generation=3,
    logical_core_sizes=(1, 2),
    sbuf_bytes=212_984,
    hbm_bytes=24 * 2**30 - 2 * _RUNTIME_BYTES,
    tensor_ghz=2.4,
    vector_ghz=0.96,
    scalar_ghz=1.2,
    gpsimd_ghz=1.2,
    dma_engine_bytes_per_ns=23,
    hbm_bytes_per_ns=680,
    dma_issue_ns=650,
    launch_ns=20_000,
    costs=Costs(
        matmul_start_cycles=14,
        matmul_column_cycles=1,
        sparse_array_slowdown=0,
        tensor_latency_ns=200,
        tensor_idle_ns=3000,
        tensor_warming_ns=6820,
        tensor_window_ns=3410,
        vector_start_cycles=60,
        vector_psum_start_cycles=100,
        scalar_start_cycles=204,
        scalar_copy_start_cycles=105,
        vector_column_cycles=64,
        scalar_column_cycles=136,
        vector_readout_ns=84,
        scalar_readout_ns=280,
        reciprocal_cycles=6.25,
        memset_cycles=0.8,
        hbm_read_gap_bytes=650,
        software_issue_ns=560,
        software_run_ns=0.74,
        trigger_ns=170,
        loop_entry_ns=10_000,
        loop_trip_ns=5000,
        to_device_bytes_per_ns=10,
        to_host_bytes_per_ns=10,
        host_wait_ns=29_000,
        collective_ns=((2, 9800), (4, 11_300), (8, 13_400)),
        all_reduce_bytes_per_ns=((2, 48), (4, 125), (8, 62)),
        ranks_barrier_ns=((2, 0.15e6), (4, 1e6), (8, 1.5e6), (16, 2e6), (32, 2.5e6), (64, 3e6)),
    ),
    exact_tensor_transpose=True,
    scalar_copies=True,
    constant_activation_bias=True,
    copy_takes_tile_bias=True,
    psum_holds_several_sums=True,
    integer_tensor_scalar_multiply=True,
    gpsimd_rsqrt=True,
    hardware_dge=True,
    dma_transpose=True,
    sendrecv=True,
    range_select=True,
    double_row=True,
    fast_vector_modes=True,
    two_vector_inputs=True,
    short_instructions_overlap=True,
    separate_ports=True,
    fp32_transpose_passes=2,
    array_columns_min=32,
)
# Nobody has published a time from this chip. What AWS does not document of it is trn2's.
_TRN3 = replace(
    _TRN2,
    name="trn3",
    generation=4,
    sbuf_bytes=245_752,
    hbm_bytes=36 * 2**30 - 2 * _RUNTIME_BYTES,
    vector_ghz=1.2,
    dma_engine_bytes_per_ns=33,
    hbm_bytes_per_ns=1100,
    matmul_moving_max=PSUM_BANKS * MATMUL_MOVING_MAX,
    fast_scalar_modes=True,
    microscaling=True,
    calibrated=False,
)
TARGETS = {
    "inf2": replace(_TRN1, name="inf2"),
    "trn1": _TRN1,
    "trn1n": replace(_TRN1, name="trn1n"),
    "trn2": _TRN2,
    "trn3": _TRN3,
}
