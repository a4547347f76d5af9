"""Calls that run again in backward, in one piece or in slices, and the offloading of what they keep."""
