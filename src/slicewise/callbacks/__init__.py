"""The public callbacks: arguments, hooks and stored state."""
