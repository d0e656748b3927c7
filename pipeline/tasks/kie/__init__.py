"""Key information extraction from documents. docs/kie.md is its manual."""

from pipeline.tasks.kie.pick_file import convert_weights
from pipeline.tasks.kie.task import build_task

__all__ = ["build_task", "convert_weights"]
