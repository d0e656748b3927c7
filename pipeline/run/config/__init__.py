"""Loading and checking a config, building its task, and telling two runs apart."""
