"""Labels for new samples, from a finished clustering."""
