"""`--mode=export`: a checkpoint's weights as safetensors, or its model for transformers, JAX or torch."""

import copy
import dataclasses
import importlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict
from torch import Tensor

import pipeline
from pipeline import atomic
from pipeline.core.errors import InputError, listed
from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState
from pipeline.core.steps import apply_model
from pipeline.core.task import Batch, Request
from pipeline.interop import hub_folder, model_calls, weight_files
from pipeline.run.config import identity
from pipeline.run.config.paths import PathLike, local_path
from pipeline.run.feed import loading
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.run.modes import load, opening
from pipeline.run.modes.context import run_context
from pipeline.run.processes import exchange
from pipeline.run.store import records, weight_sources
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)


def export(
    config: ConfigDict | None = None,
    workdir: PathLike | None = None,
    output: PathLike | None = None,
    *,
    checkpoint: str | int = "best",
) -> None:
    """Writes a trained model. `config.monitor.weights` chooses the raw or the averaged weights.

    Args:
        config: By default, the run's. To change a key, or for a task of your own, start from `stored_config`.
        workdir: The run directory.
        output: A .safetensors file gets every key of `state_dict`. A .jax or .pt2 file gets the model's
            forward pass with its weights, in the format of `jax.export` or `torch.export`. Those two read a
            few training examples. A new folder gets a Hugging Face model, or only its peft adapter.
        checkpoint: "best", "last" or a step.
    """
    config, run = opening.choose_source(config, workdir)
    if run is None or output is None:
        raise InputError("To export, name a run in --workdir and a file in --output.")
    is_folder = _names_folder(local_path(output, "--output"))
    output = _new_folder(output) if is_folder else opening.output_path(output, ".safetensors", ".jax", ".pt2")
    weights_only = is_folder or output.suffix.lower() == ".safetensors"
    config = copy.deepcopy(config)
    config.device = "cpu"  # A run that was trained on a GPU exports without one.
    with run_context(config, run) as context:
        state = opening.open_state(
            context, run, str(checkpoint), Request("export" if weights_only else "train")
        )
        ema = context.scorer.ema

        def write() -> None:
            opening.say_if_replacing(output)
            if is_folder:
                with atomic.replacing(output) as partial:
                    content = hub_folder.write(load.as_module(state, ema), partial)
            elif weights_only:
                content = _write_weights(output, state, ema, context.config, run)
            else:
                content = _write_program(output, state, ema, context.feed)
            kind = "averaged (EMA)" if ema else "raw"
            log.info("Wrote the %s weights of step %d to %s: %s.", kind, int(state.step), output, content)

        exchange.on_main(context.group, write)


def _names_folder(path: Path) -> bool:
    """What follows the dot of "llama-3.1-tuned" is no suffix."""
    return not re.fullmatch(r"\.[a-z][a-z\d]*", path.suffix.lower())


def _new_folder(output: PathLike) -> Path:
    path = local_path(output, "--output").resolve()
    if path.is_file() or (path.is_dir() and any(path.iterdir())) or path == Path.cwd():
        raise InputError(
            f"--output={output} is taken. Name a new folder, or a .safetensors, .jax or .pt2 file."
        )
    return path


def _write_weights(output: Path, state: TrainState, ema: bool, config: ConfigDict, run: RunDir) -> str:
    tensors = apply_model(state, lambda model: model.state_dict(), ema=ema)
    if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
        raise InputError(f"safetensors holds only tensors, and the model's {listed(others)} is none.")
    record = {
        "version": pipeline.__version__,
        "task": identity.to_json(config.task),
        "step": int(state.step),
        "weights": "ema" if ema else "raw",
        "assets": records.read_assets(run),
        "settings": weight_sources.carried_settings(identity.to_json(config)),
    }
    weight_files.write(output, tensors, record)
    return f"{len(tensors)} tensors"


def _write_program(output: Path, state: TrainState, ema: bool, feed: Feed) -> str:
    for_jax = output.suffix.lower() == ".jax"
    exporter = importlib.import_module(f"pipeline.interop.{'jax.serving' if for_jax else 'torch_export'}")
    loading.prepare(state)
    calls = [model_calls.capture(state, batch, ema) for batch in _sample_batches(state, feed)]
    load.as_module(state, ema)
    content, axes = exporter.serialize(calls)
    with atomic.replacing(output) as partial:
        partial.write_bytes(content)
    arguments = calls[0].describe(axes)
    return f"a function of ({arguments.replace('int64[', 'int32[') if for_jax else arguments})"


def _sample_batches(state: TrainState, feed: Feed) -> Iterator[Batch]:
    """Training batches of several sizes, from which the export learns which axes vary."""
    for size in model_calls.BATCH_SIZES:
        plan = dataclasses.replace(feed.plan, batch_size=size, accum_steps=1, group=DataParallel())
        yield from training_batches(
            state, dataclasses.replace(feed, plan=plan, seed=size, num_workers=0), range(1)
        )
