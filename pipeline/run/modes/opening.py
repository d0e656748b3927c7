"""Opens trained weights for eval, predict and export. It writes nothing, so the run may still be going."""

import dataclasses
import logging
from pathlib import Path

from pipeline.core import state_tree
from pipeline.core.errors import InputError
from pipeline.core.state import TrainState
from pipeline.core.task import Request
from pipeline.run.config import building, identity
from pipeline.run.loop import solver
from pipeline.run.modes.context import Context
from pipeline.run.store import resuming, rundir, storage, warm_start

log = logging.getLogger(__name__)


def open_state(context: Context, workdir: Path, which: str, request: Request) -> TrainState:
    """The weights and averages of a run's "best", "last" or numbered checkpoint, without moments."""
    config = context.config
    assets = rundir.read_assets(workdir)
    checkpoint = resuming.find_together(workdir, which, context.team, set_aside=False)
    if checkpoint is None:
        raise InputError(f"{workdir} has no good checkpoint yet.")
    task = building.build_task(config, dataclasses.replace(request, assets=assets))
    for note in task.notes:
        log.info("%s", note)
    like = solver.weights_only_state(config, task, context.device, context.group)
    stored = {name: tensor for name, tensor in checkpoint.tensors.items() if _is_weight(name)}
    unused = {name: tensor for name, tensor in state_tree.named_tensors(like).items() if not _is_weight(name)}
    state = state_tree.with_tensors(like, {**stored, **unused}, f"The checkpoint {checkpoint.path}")
    log.info("Using %s", checkpoint.path)
    return state.replace(
        frozen=storage.frozen_weights(checkpoint.path, checkpoint.tensors, checkpoint.meta, like.frozen)
    )


def open_initial_state(context: Context, request: Request) -> TrainState:
    """The weights that `config.init_from` names, with no run around them."""
    config = context.config
    source = warm_start.read_source(config)
    # A whole model of this task brings its labels, so the training data is not needed.
    if source.task == identity.to_json(config.task) and not config.init_exclude:
        request = dataclasses.replace(request, assets=source.assets)
    task = building.build_task(config, request)
    for note in task.notes:
        log.info("%s", note)
    warm_start.warm_start(config, task, source)
    return solver.weights_only_state(config, task, context.device, context.group)


def _is_weight(name: str) -> bool:
    return name.partition(".")[0] in ("step", "rng", "params", "buffers", "ema")
