"""The commands. Each parses its arguments before importing torch, and returns the exit status."""
