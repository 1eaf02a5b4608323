"""The jobs that join files to numerics, within a memory plan."""
