"""`--mode=export`: a checkpoint's weights as a safetensors file that the plain module loads."""

import copy
import logging
from pathlib import Path

from ml_collections import ConfigDict
from torch import Tensor

import pipeline
from pipeline.core.errors import InputError, listed
from pipeline.core.steps import apply_model
from pipeline.core.task import Request
from pipeline.interop import weight_files
from pipeline.run.config import identity
from pipeline.run.loop import scoring
from pipeline.run.modes import opening
from pipeline.run.modes.context import entered
from pipeline.run.store import rundir

log = logging.getLogger(__name__)


def export(config: ConfigDict, workdir: Path, output: Path, *, checkpoint: str = "best") -> None:
    """Writes every key of `state_dict`. `config.monitor.weights` chooses the raw or the averaged weights."""
    if output.suffix.lower() != ".safetensors" or output.is_dir():
        raise InputError(f"--output={output} must name a file that ends in .safetensors.")
    config = copy.deepcopy(config)
    config.device = "cpu"  # A run that was trained on a GPU exports without one.
    with entered(config) as context:
        state = opening.open_state(context, workdir, checkpoint, Request("export"))
        ema = scoring.uses_ema(context.config)
        tensors = apply_model(state, lambda model: model.state_dict(), ema=ema)
        if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
            raise InputError(f"safetensors holds only tensors, and the model's {listed(others)} is none.")
        record = {
            "version": pipeline.__version__,
            "task": identity.to_json(config.task),
            "step": int(state.step),
            "weights": "ema" if ema else "raw",
            "assets": rundir.read_assets(workdir),
        }
        context.team.by_leader(lambda: weight_files.write(output, tensors, record))
        kind = "averaged (EMA)" if ema else "raw"
        log.info(
            "Wrote the %s weights of step %d to %s: %d tensors.", kind, record["step"], output, len(tensors)
        )
