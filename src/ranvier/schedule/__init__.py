"""Schedules: how a kernel's axes are tiled over partitions, free dimensions and loops."""
