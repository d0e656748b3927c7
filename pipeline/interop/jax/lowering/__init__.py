"""Turns a traced graph of ATen operators into JAX primitives."""
