"""Decompositions that PyTorch lacks, or whose own suit the chip badly. Importing a module registers them."""

from ranvier.frontends.torch.decompositions import (  # noqa: F401
    bags,
    bessel,
    checked,
    elementary,
    experts,
    gamma,
    gradients,
    indexing,
    linear_algebra,
    quantized,
    sampling,
    segments,
    statistics,
    transformer,
)
