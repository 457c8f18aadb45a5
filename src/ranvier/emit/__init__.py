"""Prints machine programs as NKI."""
