"""Follows the samples through a function's operations, to show that its slices add up to the whole."""
