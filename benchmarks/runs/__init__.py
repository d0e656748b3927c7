"""Whole processes, from the command to the result."""
