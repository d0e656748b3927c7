"""Everything with effects: the loop, evaluation, checkpoints, logs and launch."""
