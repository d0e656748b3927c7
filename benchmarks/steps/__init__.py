"""The bare training step, on batches that are ready."""
