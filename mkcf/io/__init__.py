"""Inputs, the store and results: everything that touches a file."""
