"""Joining the other processes of a job, exchanging values with them, and signals."""
