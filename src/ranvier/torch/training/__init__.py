"""Compiles a whole training step, whose weights and optimizer state stay on the device."""

from ranvier.torch.training.step import CompiledStep, compile_step

__all__ = ["CompiledStep", "compile_step"]
