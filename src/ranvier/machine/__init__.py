"""Machine programs: rolled loops of NeuronCore instructions over buffers."""
