"""Numerical checks of what is no property of an axis: windows of time, and dropped padding."""
