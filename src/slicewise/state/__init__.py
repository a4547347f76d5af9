"""Snapshots and rollback."""
