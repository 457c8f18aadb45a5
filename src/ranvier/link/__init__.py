"""Joins scheduled kernels into launches, and launches into the program that the host runs."""
