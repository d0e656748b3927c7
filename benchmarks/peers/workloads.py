"""The models, and the one optimizer setting that every route trains them with."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from pipeline.core.parallel import DataParallel
from pipeline.core.state import TrainState
from pipeline.core.task import Batch, Request, Task
from pipeline.run.config import building, config_files
from pipeline.run.feed import loading
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.training import training_batches
from pipeline.run.loop import solver
from pipeline.run.processes import launch

WEIGHT_DECAY, CLIP_NORM = 0.01, 1.0
EPS = 1e-4  # The default would amplify rounding in biases that have no true gradient.

_SHARED = {
    "model.dropout": "0",  # Compiled dropout draws other numbers, and the losses could not be compared.
    "train.accum_steps": "1",
    "optim.name": "adamw",
    "optim.lr": "1e-4",
    "optim.lr_batch_size": "none",
    "optim.eps": str(EPS),
    "optim.betas": "0.9,0.999",
    "optim.weight_decay": str(WEIGHT_DECAY),
    "optim.clip_norm": str(CLIP_NORM),
    "optim.no_decay": "",
    "optim.decay_vectors": "true",
    "optim.groups": "",
    "optim.ema_decay": "0",
    "monitor.weights": "auto",
    "optim.schedule": "constant",
    "optim.warmup_steps": "0",
    "optim.decay_drop": "0",
    "guard.max_empty_share": "none",
    "guard.max_loss": "none",
}


@dataclass(frozen=True)
class Model:
    config: str
    folder: str
    """Under the data folder. Empty for a demo."""
    batches: int
    """Steps in a round."""
    overrides: Sequence[tuple[str, str]] = ()


_DIGITS = (
    ("data.train", "digits_train.json"),
    ("data.val", "digits_valid.json"),
    ("data.test", "digits_test.json"),
)
_WIDE = (
    ("data.num_workers", "0"),
    ("model.frequency_bias", "true"),
    ("model.position_dropout", "0"),
    ("model.reference_init", "false"),
)
MODELS = {
    "narrow": Model("sgg:small", "sgg/vrd", 100),
    "wide": Model("sgg:full", "sgg/vrd", 6, _WIDE),
    "sgg": Model("sgg:small", "sgg/robot", 24, (("model.appearance_dropout", "0"),)),
    "kie": Model("kie:small", "kie/sroie", 12),
    "speech": Model("speech:small", "speech", 3, _DIGITS),
    "planning": Model(
        "planning:small",
        "planning/kitti_comma_layout",
        12,
        # At the usual rate, rounding alone takes even plain and fused AdamW 1% apart.
        (("data.train", "split.txt"), ("data.val", "split.txt"), ("optim.lr", "1e-5")),
    ),
    "grounding": Model("grounding:small", "grounding/bccd_voc", 6),
}


@dataclass(frozen=True)
class Workload:
    """A model and how to measure it. It is sent to each route's process."""

    model: Model
    data: Path
    overrides: Sequence[tuple[str, str | None]]
    rounds: int
    """Timed ones. A round for warming up comes first."""

    @property
    def steps(self) -> int:
        return (self.rounds + 1) * self.model.batches

    def config(self, compile: bool) -> ConfigDict:
        config = config_files.load_config(self.model.config)
        root = str(self.data / self.model.folder) if self.model.folder else ""
        own = {"data.root": root, "compile": "on" if compile else "off"}
        config_files.apply_overrides(
            config, [*_SHARED.items(), *own.items(), *self.model.overrides, *self.overrides]
        )
        return building.resolve(config)


def build(config: ConfigDict) -> tuple[Task, TrainState]:
    """The task, and a state without moments on the module's own tensors, for its frozen stage."""
    task = building.build_task(config, Request())
    state = solver.weights_only_state(
        config, task, launch.choose_device(config.device), DataParallel.current()
    )
    loading.prepare(state)
    return task, state


def loading_seconds(workload: Workload) -> float:
    """To read, collate and encode one step's batch, once the feature cache is full."""
    config = workload.config(compile=False)
    _, state = build(config)
    for _ in range(2):
        start = time.perf_counter()
        load_batches(state, config, workload.model.batches, bucketed=False)
    return (time.perf_counter() - start) / workload.model.batches


def load_batches(state: TrainState, config: ConfigDict, count: int, *, bucketed: bool) -> list[Batch]:
    """The run's first batches, on the device. Unless `bucketed`, each is padded only to its own largest."""
    return list(training_batches(state, Feed.of(config), range(count), bucketed=bucketed))
