"""Language-grounded object detection. docs/grounding.md is its manual."""

from pipeline.tasks.grounding.glip_file import convert_weights
from pipeline.tasks.grounding.task import build_task

__all__ = ["build_task", "convert_weights"]
