"""Every hardware number, once, as data per chip. Figures are per physical NeuronCore."""

from dataclasses import dataclass, replace

__all__ = ["TARGETS", "Target"]

PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
MATMUL_MOVING_MAX = 512
VECTOR_TRANSPOSE_MAX = 32
PATTERN_FREE_DIMS = 3
PATTERN_STRIDE_MAX = 32767
PATTERN_COUNT_MAX = 65535
PSUM_ELEMENTS_MAX = 4096
DMA_ENGINES = 16


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    generation: int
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
    dma_latency_ns: float = 1300
    dma_min_run_bytes: int = 2450
    """A shorter contiguous run occupies its DMA engine as long as one of this size."""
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
)
TARGETS = {
    "inf2": replace(_TRN1, name="inf2"),
    "trn1": _TRN1,
    "trn1n": replace(_TRN1, name="trn1n"),
    "trn2": _TRN2,
}
