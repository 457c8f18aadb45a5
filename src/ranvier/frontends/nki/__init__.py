"""Reads the call of a hand-written NKI kernel inside a model, for either framework."""

from ranvier.frontends.nki.calls import Read, intercepting, known, read_call, simulate

__all__ = ["Read", "intercepting", "known", "read_call", "simulate"]
