"""The front end for XLA: HLO protos, HLO text and StableHLO."""

from ranvier.frontends.hlo.loading import ModelSource, load
from ranvier.frontends.hlo.lowering import lower
from ranvier.frontends.hlo.operators import operators
from ranvier.graph.ir import Model

__all__ = ["ModelSource", "operators", "read"]


def read(source: ModelSource) -> Model:
    """Reads a model from a file, a directory that holds one, a file's bytes, or text."""
    return lower(load(source))
