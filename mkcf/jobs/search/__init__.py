"""The searches for neighbours. Each is a fixed list of parts, which can run in any order."""
