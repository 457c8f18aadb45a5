"""The calls that make a NEFF, with the signatures of nki 0.6.0."""
