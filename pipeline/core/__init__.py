"""Pure state, steps and optimizers. No I/O, no config and no JAX."""
