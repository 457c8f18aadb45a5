"""Rewrites a graph with HLO's meaning into one that uses only the chip's types and functions."""

from ranvier.graph.legalize.boundary import legalize

__all__ = ["legalize"]
