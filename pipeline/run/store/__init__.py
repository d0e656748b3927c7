"""The run directory, its checkpoints, and weights from elsewhere."""
