"""How a call's arguments and results map to the flat tensors of a compiled model."""
