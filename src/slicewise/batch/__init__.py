"""Finds the samples in a batch; cuts, trims and joins them."""
