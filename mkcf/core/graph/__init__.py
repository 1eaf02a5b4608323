"""From lists of neighbours to a graph, its tree, and the cuts of that tree."""
