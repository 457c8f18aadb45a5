"""Every hardware number, once.

`chips` has sizes, capabilities and constants; `cycles` and `overheads` the formulas of time; `ranges` the activations.
"""

from ranvier.target.chips import (
    BN_STATS_MAX,
    DMA_ENGINES,
    GPSIMD_CORE_PARTITIONS,
    MATMUL_MOVING_MAX,
    MX_GROUP_PARTITIONS,
    MX_PACKING,
    MX_SCALES_PER_QUADRANT,
    PARTITIONS,
    PARTITIONS_PER_DMA_ENGINE,
    PATTERN_COUNT_MAX,
    PATTERN_FREE_DIMS,
    PATTERN_STRIDE_MAX,
    PSUM_BANK_BYTES,
    PSUM_BANKS,
    PSUM_ELEMENTS_MAX,
    QUADRANT,
    TARGETS,
    VECTOR_TRANSPOSE_MAX,
    Target,
)

__all__ = [
    "BN_STATS_MAX",
    "DMA_ENGINES",
    "GPSIMD_CORE_PARTITIONS",
    "MATMUL_MOVING_MAX",
    "MX_GROUP_PARTITIONS",
    "MX_PACKING",
    "MX_SCALES_PER_QUADRANT",
    "PARTITIONS",
    "PARTITIONS_PER_DMA_ENGINE",
    "PATTERN_COUNT_MAX",
    "PATTERN_FREE_DIMS",
    "PATTERN_STRIDE_MAX",
    "PSUM_BANKS",
    "PSUM_BANK_BYTES",
    "PSUM_ELEMENTS_MAX",
    "QUADRANT",
    "TARGETS",
    "VECTOR_TRANSPOSE_MAX",
    "Target",
]
