"""Scene graph generation. docs/sgg.md is its manual."""

from pipeline.tasks.sgg.task import build_task

__all__ = ["build_task"]
