"""Checks that a model fits the chip's HBM, and says what to do if not."""

from collections.abc import Collection, Iterable

from ranvier.base.affine import ceil_div
from ranvier.base.units import size
from ranvier.errors import InputError, UnsupportedError
from ranvier.kernel.steps import Tensor
from ranvier.target import Target

ELEMENTS_MAX = 2**31 - 1
"""NKI's integers have 32 bits."""


def check_fits(tensors: Collection[Tensor], target: Target) -> None:
    """`tensors` are in HBM at the same time."""
    total = sum(tensor.bytes for tensor in tensors)
    if total > target.hbm_bytes:
        largest = sorted(tensors, key=lambda tensor: -tensor.bytes)[:3]
        listing = "".join(f"\n  {size(t.bytes):>10}  {t.dtype}[{t.size}]  {t.source}" for t in largest)
        raise InputError(
            "hbm-limit",
            f"the model needs {size(total)} of HBM at once, and a core of {target.name} has {size(target.hbm_bytes)}. "
            f"Its largest tensors are:{listing}\nUse a smaller batch or 16-bit types, or shard it over at least "
            f"{ceil_div(total, target.hbm_bytes)} ranks.",
        )


def check_addressable(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.size > ELEMENTS_MAX:
            raise UnsupportedError(
                "tensor-limit",
                f"{tensor.source} makes a tensor of {tensor.size:,} elements, and NKI can address {ELEMENTS_MAX:,}. "
                "Use a smaller batch, or split the tensor.",
            )
