"""Where a run's numbers and pictures go: metrics.jsonl, TensorBoard and Weights & Biases."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.rng import derive_seed
from pipeline.core.task import Audio
from pipeline.run.config import identity
from pipeline.run.config.config_files import flatten
from pipeline.run.store import rundir

Media = Image.Image | Audio | str


class Writer(Protocol):
    def scalars(self, step: int, split: str, values: Mapping[str, float]) -> None: ...
    def media(self, step: int, name: str, item: Media) -> None: ...
    def summary(self, step: int, values: Mapping[str, float]) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class TensorBoardWriter:
    def __init__(self, workdir: Path, config: ConfigDict, purge_from: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Event files are read in the order of their names, which begin with the second they were opened in.
        opened = [path.name.split(".")[3] for path in workdir.glob("tensorboard/events.out.tfevents.*")]
        if str(int(time.time())) in opened:
            time.sleep(1)
        self._config = identity.to_json(config)
        self._events = SummaryWriter(str(workdir / "tensorboard"), purge_step=purge_from, max_queue=1000)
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
    def __init__(self, workdir: Path, config: ConfigDict) -> None:
        self._wandb = require_wandb()
        self._run = self._wandb.init(
            project=config.log.wandb_project,
            name=workdir.resolve().name,
            id=f"{derive_seed(str(workdir.resolve()), (workdir / '.lock').stat().st_mtime_ns):x}",
            resume="allow",
            dir=workdir,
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

    def flush(self) -> None:
        """W&B's own process writes as rows arrive."""

    def close(self) -> None:
        self._run.finish()


def require_wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise InputError("config.log.wandb_project needs an extra: pip install 'purestep[wandb]'.") from error
    return wandb


class Logbook:
    """metrics.jsonl and the optional writers. On opening, it forgets the rows after the checkpoint's."""

    def __init__(self, workdir: Path, config: ConfigDict, step: int, rows: int, redoes_step: bool) -> None:
        """The checkpoint at `step` counted `rows`; `redoes_step` if its evaluation is still to come."""
        path = workdir / "metrics.jsonl"
        path.touch()
        self._file = path.open("r+b")
        self.rows, end, at_step = 0, 0, []
        for line in self._file:
            if self.rows == rows or not line.endswith(b"\n"):
                break
            self.rows, end = self.rows + 1, end + len(line)
            if redoes_step and line.startswith(b'{"step": %d,' % step):
                at_step.append(json.loads(line))
        self._file.seek(end)
        self._file.truncate()

        self._writers: list[Writer] = []
        if config.log.tensorboard:
            board = TensorBoardWriter(workdir, config, step if redoes_step or not step else step + 1)
            for row in at_step:
                board.scalars(
                    row.pop("step"), row.pop("split"), {k: v for k, v in row.items() if v is not None}
                )
            self._writers.append(board)
        if config.log.wandb_project:
            self._writers.append(WandbWriter(workdir, config))

    def scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        row = rundir.finite_json({"step": step, "split": split, **values} | {"step": step, "split": split})
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self.rows += 1
        for writer in self._writers:
            writer.scalars(step, split, values)

    def media(self, step: int, name: str, item: Media) -> None:
        for writer in self._writers:
            writer.media(step, name, item)

    def summary(self, step: int, values: Mapping[str, float]) -> None:
        for writer in self._writers:
            writer.summary(step, values)

    def flush(self) -> None:
        """Makes the rows so far outlast a crash, as the checkpoint that counts them will."""
        os.fsync(self._file.fileno())
        for writer in self._writers:
            writer.flush()

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
        self._file.close()
