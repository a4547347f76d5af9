"""Ordinary Lightning models and data, one topic a file. The files in configs/ add slicewise to them."""
