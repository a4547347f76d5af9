"""Measures a step, and chooses what fits in the least time."""
