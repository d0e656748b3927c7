"""A language model that listens (SALMONN). docs/speech.md is its manual."""

from pipeline.tasks.speech.salmonn_file import convert_weights
from pipeline.tasks.speech.task import build_task

__all__ = ["build_task", "convert_weights"]
