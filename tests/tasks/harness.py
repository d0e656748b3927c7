"""What the tasks' tests share. Keys are written with two underscores for the dot."""

import importlib

import torch

from pipeline import tasks
from pipeline.core.task import Request
from tests.remembering import checking_evidence
from tests.runs import configured


def changed(config, changes):
    return configured({key.replace("__", "."): value for key, value in changes.items()}, config)


def load_with(tiny_config, root, request=None, **changes):
    config = tiny_config(root, **changes)
    load_data = importlib.import_module(f"pipeline.tasks.{config.task}.loading").load_data
    with checking_evidence():
        return load_data(config, request or Request())


def build_with(tiny_config, root, request=None, **changes):
    config = tiny_config(root, **changes)
    torch.manual_seed(0)
    return tasks.builder(config.task)(config, request)
