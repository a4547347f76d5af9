"""Reads the terms of a loss off its autograd graph."""
