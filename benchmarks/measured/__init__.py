"""Kernels whose times on real chips are public. The kernels and most of the times are read from checkouts."""
