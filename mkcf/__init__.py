"""Cluster data whose kernels do not fit in memory."""
