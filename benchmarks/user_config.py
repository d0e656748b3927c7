"""The models of user_models.py as tasks: python main.py --config=benchmarks/user_config.py:transformer"""

from ml_collections import ConfigDict

import pipeline
from benchmarks.user_models import USER_MODELS, loss_fn
from pipeline.configs.base import get_config as base_config


def build_task(config: ConfigDict) -> pipeline.Task:
    user = USER_MODELS[config.model.name]
    return pipeline.Task(user.build(config.model.dropout), loss_fn, splits=user.splits())


def get_config(name: str) -> ConfigDict:
    config = base_config()
    config.task = build_task
    config.model.update(name=name, dropout=0.1)
    config.data.batch_size = USER_MODELS[name].batch_size
    return config
