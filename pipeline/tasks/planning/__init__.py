"""Trajectory planning from video. docs/planning.md is its manual."""

from pipeline.tasks.planning.deepdive_file import convert_weights
from pipeline.tasks.planning.task import build_task

__all__ = ["build_task", "convert_weights"]
