"""`nki.typing`: annotations for a kernel's parameters."""

from ranvier.sim.tensor import NkiTensor

__all__ = ["mutable_tensor", "tensor"]


class tensor(NkiTensor):
    """A tensor argument. A subscript, such as a shape, is only for the reader."""

    def __class_getitem__(cls, description: object) -> type:
        return cls


class mutable_tensor(tensor):
    """A tensor argument that the kernel stores to."""
