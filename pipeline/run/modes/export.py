"""`--mode=export`: a checkpoint's weights as a safetensors file that the plain module loads."""

import copy
import logging

from ml_collections import ConfigDict
from torch import Tensor

import pipeline
from pipeline.core.errors import InputError, listed
from pipeline.core.steps import apply_model
from pipeline.core.task import Request
from pipeline.interop import weight_files
from pipeline.run.config import identity
from pipeline.run.config.paths import PathLike
from pipeline.run.modes import opening
from pipeline.run.modes.context import run_context
from pipeline.run.processes import exchange
from pipeline.run.store import records, weight_sources

log = logging.getLogger(__name__)


def export(
    config: ConfigDict | None = None,
    workdir: PathLike | None = None,
    output: PathLike | None = None,
    *,
    checkpoint: str | int = "best",
) -> None:
    """Writes every key of `state_dict`. `config.monitor.weights` chooses the raw or the averaged weights.

    Args:
        config: By default, the run's. To change a key, or for a task of your own, start from `stored_config`.
        workdir: The run directory.
        output: A file that ends in .safetensors.
        checkpoint: "best", "last" or a step.
    """
    config, run = opening.choose_source(config, workdir)
    if run is None or output is None:
        raise InputError("To export, name a run in --workdir and a file in --output.")
    output = opening.output_path(output, ".safetensors")
    config = copy.deepcopy(config)
    config.device = "cpu"  # A run that was trained on a GPU exports without one.
    with run_context(config, run) as context:
        state = opening.open_state(context, run, str(checkpoint), Request("export"))
        ema = context.scorer.ema
        tensors = apply_model(state, lambda model: model.state_dict(), ema=ema)
        if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
            raise InputError(f"safetensors holds only tensors, and the model's {listed(others)} is none.")
        record = {
            "version": pipeline.__version__,
            "task": identity.to_json(config.task),
            "step": int(state.step),
            "weights": "ema" if ema else "raw",
            "assets": records.read_assets(run),
            "settings": weight_sources.carried_settings(identity.to_json(context.config)),
        }
        opening.say_if_replacing(output)
        exchange.on_main(context.group, lambda: weight_files.write(output, tensors, record))
        kind = "averaged (EMA)" if ema else "raw"
        log.info(
            "Wrote the %s weights of step %d to %s: %d tensors.", kind, record["step"], output, len(tensors)
        )
