"""The sizes, speeds and capabilities of each chip. Figures are per physical NeuronCore."""

from dataclasses import dataclass, replace

PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
MATMUL_MOVING_MAX = 512
VECTOR_TRANSPOSE_MAX = 32
PATTERN_FREE_DIMS = 3
PATTERN_STRIDE_MAX = 32767
PATTERN_COUNT_MAX = 65535
PSUM_ELEMENTS_MAX = 4096
GPSIMD_CORE_PARTITIONS = 16
DMA_ENGINES = 16
PARTITIONS_PER_DMA_ENGINE = PARTITIONS // DMA_ENGINES

# Cycles of the engine concerned, from the vendor's architecture guide and instruction reference.
ISSUE_CYCLES = 64
"""The least time between the starts of two instructions on one engine."""
OVERHEAD_CYCLES = 100
"""What a Vector or Scalar instruction pays for being short, and again for waiting on another."""
SHORT_ELEMENTS = 128
"""An instruction with fewer elements in a partition is short."""
GPSIMD_START_CYCLES = 150
DYNAMIC_COPY_CYCLES = 600
"""The least that an on-chip access with a run-time offset takes."""
FP32_MATMUL_FACTOR = 4

DMA_TRANSPOSE_SHARE_HBM = 0.9
DMA_TRANSPOSE_SHARE_SBUF = 0.5
"""Throughput of a transposing transfer, as a share of a copy's, by where it reads."""
DMA_TRANSPOSE_COLUMNS = 16
"""A transposing transfer writes this many elements of each partition at a time."""


@dataclass(frozen=True, slots=True)
class Target:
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
    """The bandwidth of one HBM stack, which the cores of a logical core share."""
    dma_issue_ns: float
    """The least time between the starts of two transfers. Documented for trn2; fitted for trn1."""
    dma_min_run_bytes: int
    """A shorter contiguous run occupies its DMA engine as long as one of this size. Fitted: 30 ns."""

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
    separate_ports: bool
    """Vector has ports of its own. Otherwise it takes turns with GpSimd at SBUF, and with Scalar at PSUM."""
    fp32_transpose_passes: int

    matmul_moving_max: int = MATMUL_MOVING_MAX
    dma_latency_ns: float = 1300
    """From a transfer's issue to its first byte. It includes `dma_issue_ns`."""
    launch_ns: float = 20_000
    """Assumed: the vendor publishes no figure."""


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
    dma_issue_ns=950,
    dma_min_run_bytes=510,
    exact_tensor_transpose=False,
    scalar_copies=False,
    constant_activation_bias=False,
    copy_takes_tile_bias=False,
    psum_holds_several_sums=False,
    integer_tensor_scalar_multiply=False,
    hardware_dge=False,
    dma_transpose=False,
    sendrecv=False,
    range_select=False,
    double_row=False,
    fast_vector_modes=False,
    separate_ports=False,
    fp32_transpose_passes=4,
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
    hbm_bytes_per_ns=716,
    dma_issue_ns=600,
    dma_min_run_bytes=690,
    exact_tensor_transpose=True,
    scalar_copies=True,
    constant_activation_bias=True,
    copy_takes_tile_bias=True,
    psum_holds_several_sums=True,
    integer_tensor_scalar_multiply=True,
    hardware_dge=True,
    dma_transpose=True,
    sendrecv=True,
    range_select=True,
    double_row=True,
    fast_vector_modes=True,
    separate_ports=True,
    fp32_transpose_passes=2,
)
TARGETS = {
    "inf2": replace(_TRN1, name="inf2"),
    "trn1": _TRN1,
    "trn1n": replace(_TRN1, name="trn1n"),
    "trn2": _TRN2,
}
