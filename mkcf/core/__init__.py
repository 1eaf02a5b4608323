"""Numerics on arrays: no files, no printing."""
