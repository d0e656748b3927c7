"""Where a run's numbers and pictures go besides metrics.jsonl: TensorBoard and Weights & Biases."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.rng import derive_seed
from pipeline.core.task import Audio
from pipeline.run.config import identity
from pipeline.run.config.config_files import flatten
from pipeline.run.store.rundir import RunDir

Media = Image.Image | Audio | str


class Writer(Protocol):
    """What an entry of `Task.writers` makes. Only `scalars` is needed.

    A resumed run repeats the steps since its last checkpoint, so a writer may get a step twice.
    """

    def scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        """One row of metrics.jsonl."""

    def media(self, step: int, name: str, item: Media) -> None:
        """A PIL image, an `Audio` or text."""

    def summary(self, step: int, values: Mapping[str, float]) -> None:
        """The final scores, as "split/metric"."""

    def flush(self) -> None:
        """Called before each checkpoint."""

    def close(self) -> None:
        """Called when the run ends or stops."""


class TensorBoardWriter:
    def __init__(self, run: RunDir, config: ConfigDict, purge_from: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Event files are read in the order of their names, which begin with the second they were opened in.
        opened = [path.name.split(".")[3] for path in run.tensorboard.glob("events.out.tfevents.*")]
        if str(int(time.time())) in opened:
            time.sleep(1)
        self._config = identity.to_json(config)
        self._events = SummaryWriter(str(run.tensorboard), purge_step=purge_from, max_queue=1000)
        self._events.add_text("config", f"```json\n{json.dumps(self._config, indent=1)}\n```", purge_from)

    def scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if math.isfinite(value):
                self._events.add_scalar(f"{split}/{name}", value, step)

    def media(self, step: int, name: str, item: Media) -> None:
        if isinstance(item, str):
            self._events.add_text(name, item, step)
        elif isinstance(item, Audio):
            self._events.add_audio(name, np.asarray(item.samples).clip(-1, 1), step, item.rate)
        else:
            self._events.add_image(name, np.asarray(item.convert("RGB")), step, dataformats="HWC")

    def summary(self, step: int, values: Mapping[str, float]) -> None:
        from torch.utils.tensorboard.summary import hparams

        settings = {
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in flatten(self._config).items()
            if identity.affects_results(key)
        }
        # `add_hparams` would open a second event file, and TensorBoard reads only a folder's newest.
        for message in hparams(settings, {f"result/{name}": value for name, value in values.items()}):
            self._events._get_file_writer().add_summary(message, step)
        self.scalars(step, "result", values)

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._events.close()


class WandbWriter:
    def __init__(self, run: RunDir, config: ConfigDict) -> None:
        self._wandb = require_wandb()
        self._run = self._wandb.init(
            project=config.log.wandb_project,
            name=run.path.resolve().name,
            id=f"{derive_seed(str(run.path.resolve()), run.lock.stat().st_mtime_ns):x}",
            resume="allow",
            dir=run.path,
            config=identity.to_json(config),
        )
        # W&B drops a row whose own step is not the highest yet, as after a resume.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **{f"{split}/{name}": value for name, value in values.items()}})

    def media(self, step: int, name: str, item: Media) -> None:
        if isinstance(item, Audio):
            item = self._wandb.Audio(np.asarray(item.samples), item.rate)
        elif not isinstance(item, str):
            item = self._wandb.Image(item)
        self._run.log({"step": step, name: item})

    def summary(self, step: int, values: Mapping[str, float]) -> None:
        self._run.summary.update({f"result/{name}": value for name, value in values.items()})

    def close(self) -> None:
        self._run.finish()


def require_wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise InputError("config.log.wandb_project needs an extra: pip install 'purestep[wandb]'.") from error
    return wandb
