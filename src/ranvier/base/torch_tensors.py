"""PyTorch's tensors and element types in Ranvier's terms."""

import torch

from ranvier.base.dtypes import Array, DType
from ranvier.errors import UnsupportedError

_TORCH_TYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.value) for dtype in DType if hasattr(torch, dtype.value)
}
_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}
_SAME_WIDTH = {1: DType.S8, 2: DType.S16, 4: DType.S32, 8: DType.S64}


def element_type(dtype: torch.dtype) -> DType:
    """A complex type gives the type of its parts."""
    real = dtype.to_real() if dtype.is_complex else dtype
    if real not in _TYPES:
        raise UnsupportedError("unsupported-type", f"the chip has no {dtype}. Convert the tensor to another type.")
    return _TYPES[real]


def to_array(tensor: torch.Tensor) -> Array:
    """Shares the tensor's memory. A complex tensor gains a last axis for its two parts."""
    dtype = element_type(tensor.dtype)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    # NumPy and PyTorch exchange neither bfloat16 nor float8, so the bits travel as integers.
    return real.view(_TORCH_TYPES[_SAME_WIDTH[dtype.bytes]]).numpy().view(dtype.numpy)


def to_tensor(array: Array, *, is_complex: bool = False) -> torch.Tensor:
    """The inverse of `to_array`, as a copy that the caller may write."""
    dtype = DType(array.dtype.name)
    bits = torch.from_numpy(array.copy().view(_SAME_WIDTH[dtype.bytes].numpy))
    real = bits.view(_TORCH_TYPES[dtype])
    return torch.complex(real[..., 0], real[..., 1]) if is_complex else real
