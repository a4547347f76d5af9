"""Runs one batch: routes, audits, windows and retries."""
