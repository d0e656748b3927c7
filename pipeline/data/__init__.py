"""Sampling order, padding, the frozen-feature cache and tolerant file reading."""
