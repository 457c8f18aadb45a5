"""Says where a wrong result first goes wrong, and which layers auto-cast hurts most."""

from ranvier.debug.divergence.report import Locator, describe_cast_errors, describe_mismatch

__all__ = ["Locator", "describe_cast_errors", "describe_mismatch"]
