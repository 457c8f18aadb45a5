"""Tensors whose shape depends on data. Each is held at the largest size that it can have, beside its true size.

The padding comes last along each axis, and may hold anything. So each op that looks along such an axis, or checks
values, has a *handler*: a PyTorch function of `Padded` operands, which first fills the padding with something harmless.
`lowering` records the handler, whose shapes are all fixed, and keeps the sizes.
"""

from ranvier.frontends.torch.bounded import indexing, local, movement, reductions, selections  # noqa: F401
from ranvier.frontends.torch.bounded.padded import handler_of

__all__ = ["handler_of"]
