"""Budgets, meters and the choice of a slice size."""
