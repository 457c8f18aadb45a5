"""From PyTorch to a `Model`: `capture` exports a call, and `to_model` lowers what it captured."""

from ranvier.frontends.torch.capture import capture
from ranvier.frontends.torch.captured import Captured
from ranvier.frontends.torch.stage import to_model

__all__ = ["Captured", "capture", "to_model"]
