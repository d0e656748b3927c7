"""Key information extraction from documents. docs/kie.md is its manual."""

from pipeline.tasks.kie.task import build_task

__all__ = ["build_task"]
