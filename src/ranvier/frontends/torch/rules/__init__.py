"""Rules that build graph nodes for ATen ops. Importing a module registers its rules."""

from ranvier.frontends.torch.rules import (  # noqa: F401
    complex_numbers,
    contractions,
    control,
    creation,
    indexing,
    linear_algebra,
    norms,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resizing,
    views,
)
