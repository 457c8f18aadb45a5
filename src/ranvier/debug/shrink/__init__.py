"""Shrinks an HLO module for as long as something keeps failing on it."""

from ranvier.debug.shrink.search import Size, reduce, size_of

__all__ = ["Size", "reduce", "size_of"]
