"""Rules that build graph nodes for ATen ops. Importing a module registers its rules."""

from ranvier.frontends.torch.rules import (  # noqa: F401
    assertions,
    collectives,
    complex_numbers,
    contractions,
    control,
    creation,
    dropout,
    gradients,
    indexing,
    linear_algebra,
    losses,
    norms,
    numbers,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resizing,
    views,
    window_gradients,
)
