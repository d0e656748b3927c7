"""Arrays, weights and optimizer state to and from JAX, Flax and Optax."""
