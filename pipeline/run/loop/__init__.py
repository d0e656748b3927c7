"""The training loop, and the scoring, monitoring and compiling that it calls."""
