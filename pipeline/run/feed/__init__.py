"""Batches for the loop: data sets, streams and worker processes."""
