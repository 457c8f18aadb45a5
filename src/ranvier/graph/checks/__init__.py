"""Checks at run time. A kernel cannot raise an error, so it reports the first that failed, and the host raises."""

from ranvier.graph.checks.collect import Checks

__all__ = ["Checks"]
