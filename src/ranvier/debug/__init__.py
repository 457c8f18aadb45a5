"""Finding where a model goes wrong, and shrinking it to the part that does."""
