"""Opens trained weights for eval, predict and export. It writes nothing, so the run may still be going."""

import dataclasses
import logging
from pathlib import Path

from ml_collections import ConfigDict

from pipeline.core import filling
from pipeline.core.errors import InputError, listed
from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState
from pipeline.core.task import Request
from pipeline.run.config import identity
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.loop import solver
from pipeline.run.modes.context import Context
from pipeline.run.store import checkpoints, records, warm_start
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)


def choose_source(config: ConfigDict | None, workdir: PathLike | None) -> tuple[ConfigDict, RunDir | None]:
    """The config to use, by default the run's own, and the run."""
    run = RunDir(local_path(workdir, "--workdir")) if workdir else None
    if config is None and run:
        return records.stored_config(run.path), run
    if config is None or not (run or config.get("init_from")):
        raise InputError("Name the weights to use: a run in --workdir, or any in --config.init_from.")
    return config, run


def output_path(output: PathLike, *suffixes: str) -> Path:
    path = local_path(output, "--output")
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--output={path} must name a file that ends in {' or '.join(suffixes)}.")
    return path


def say_if_replacing(*paths: Path) -> None:
    if taken := [path for path in paths if path.is_file() or (path.is_dir() and any(path.iterdir()))]:
        log.warning("Replacing what is in %s.", listed(taken))


def open_weights(context: Context, run: RunDir | None, which: str, request: Request) -> TrainState:
    return open_state(context, run, which, request) if run else open_initial_state(context, request)


def open_state(context: Context, run: RunDir, which: str, request: Request) -> TrainState:
    """The weights and averages of a run's "best", "last" or numbered checkpoint, without moments."""
    config = context.config
    if changes := identity.differences(records.read_record(run)["config"], config):
        log.info("These settings are not those of the run's training: %s.", listed(changes))
    assets = None if request.mode == "train" else records.read_assets(run)
    checkpoints.require_choice(run, which)
    if not run.steps():
        raise InputError(f"{run} has no good checkpoint yet.")
    task = context.build_task(dataclasses.replace(request, assets=assets))
    for note in task.notes:
        log.info("%s", note)
    filling.expect_checkpoint(task.model)
    like = solver.weights_only_state(config, task, context.device, _group(context, request))
    state = checkpoints.find_weights(run, which, like)
    if state is None:
        raise InputError(f"{run} has no good checkpoint yet.")
    log.info("Using %s", run.checkpoint(int(state.step)))
    return state


def open_initial_state(context: Context, request: Request) -> TrainState:
    """The weights that `config.init_from` names, with no run around them."""
    config = context.config
    source = warm_start.read_source(config)
    # A whole model of this task brings its labels, so the training data is not needed.
    if source.task == identity.to_json(config.task) and not config.init_exclude:
        request = dataclasses.replace(request, assets=source.assets)
    task = context.build_task(request)
    for note in task.notes:
        log.info("%s", note)
    warm_start.warm_start(config, task, source)
    return solver.weights_only_state(config, task, context.device, _group(context, request))


def _group(context: Context, request: Request) -> DataParallel:
    """An export is written by one process, which needs the whole weights."""
    shards = context.config.parallel.shard_weights and request.mode in ("eval", "predict")
    return dataclasses.replace(context.group, shard_weights=shards)
