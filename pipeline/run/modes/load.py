"""`load`: a run's trained model as an ordinary module."""

import torch
from ml_collections import ConfigDict
from torch import nn

from pipeline.core.state import TrainState
from pipeline.core.task import Request
from pipeline.run.config import building
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.feed.loading import Feed
from pipeline.run.modes import opening
from pipeline.run.modes.context import Context
from pipeline.run.store import records
from pipeline.run.store.rundir import RunDir


def load(workdir: PathLike, config: ConfigDict | None = None, *, checkpoint: str | int = "best") -> nn.Module:
    """The trained model, on the CPU and in eval mode. It has the averaged weights if the run scored those.

    Args:
        workdir: The run directory.
        config: Only for a task of your own. It supplies the code; the settings are the run's.
        checkpoint: "best", "last" or a step.
    """
    config = building.resolve(records.stored_config(workdir, config))
    context = Context(config, torch.device("cpu"), Feed.of(config))
    run = RunDir(local_path(workdir, "workdir"))
    state = opening.open_state(context, run, str(checkpoint), Request("export"))
    return as_module(state, context.scorer.ema)


def as_module(state: TrainState, ema: bool) -> nn.Module:
    """The task's module, overwritten with the state's weights or averages, in eval mode."""
    weights = {**state.frozen, **state.params, **state.buffers, **(state.ema if ema else {})}
    model = state.task.model
    with torch.no_grad():
        for name, own in [*model.named_parameters(), *model.named_buffers()]:
            own.copy_(weights[name])
    return model.eval()
