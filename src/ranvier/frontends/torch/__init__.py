"""The reader of PyTorch: from a call to a `Captured` graph, and from that to a `Model`.

`ranvier.torch` imports only the names here.
"""

from ranvier.frontends.torch.captured import Captured, has_values, is_operator
from ranvier.frontends.torch.limits import index_limits
from ranvier.frontends.torch.loose import memory_of
from ranvier.frontends.torch.lower import Lowering, Value, is_static, leaf, needed
from ranvier.frontends.torch.sources import op_name, source_of
from ranvier.frontends.torch.stage import SEED, Stage, to_model

__all__ = [
    "SEED",
    "Captured",
    "Lowering",
    "Stage",
    "Value",
    "has_values",
    "index_limits",
    "is_operator",
    "is_static",
    "leaf",
    "memory_of",
    "needed",
    "op_name",
    "source_of",
    "to_model",
]
