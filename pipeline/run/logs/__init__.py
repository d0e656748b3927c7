"""The console, and the writers of a run's numbers and pictures."""
