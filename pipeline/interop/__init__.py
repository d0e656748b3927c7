"""Exchange of arrays, weights and optimizer state with JAX and with weight files."""
