"""Computes values from a trace."""
