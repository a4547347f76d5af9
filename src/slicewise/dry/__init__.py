"""Runs a batch under one cap after another and undoes it, to tell what would train."""
