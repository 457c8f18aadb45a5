"""Stores a compiled model in one zip file, and runs it. It imports no compiler pass."""
