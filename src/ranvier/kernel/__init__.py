"""Kernels: iteration axes, one index map for each operand, and a scalar body."""
