"""Results and kernels in the formats of other tools."""
