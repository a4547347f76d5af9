"""Ordinary Lightning models and data, one topic a file. Only the files in configs/ mention slicewise."""
