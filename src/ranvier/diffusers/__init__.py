"""Compiles the networks of a diffusers pipeline, and gives back a pipeline of the same class."""

from ranvier.errors import require_extra

require_extra("diffusers", "ranvier.diffusers")

from ranvier.diffusers.loading import load  # noqa: E402
from ranvier.diffusers.pipeline import CompiledPipeline  # noqa: E402
from ranvier.diffusers.profile import PipelineProfile  # noqa: E402

__all__ = ["CompiledPipeline", "PipelineProfile", "load"]
