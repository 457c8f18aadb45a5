"""Compiles a Hugging Face model into one that takes its place, in `generate()` and in pipelines."""

from ranvier.errors import require_extra

require_extra("transformers", "ranvier.transformers")

from ranvier.transformers.loading import load  # noqa: E402
from ranvier.transformers.model import CompiledModel  # noqa: E402

__all__ = ["CompiledModel", "load"]
