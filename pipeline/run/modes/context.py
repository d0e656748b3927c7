"""What every mode sets up first: the other processes, the device and the console."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from ml_collections import ConfigDict

from pipeline.core.parallel import DataParallel
from pipeline.run.config import building
from pipeline.run.logs import console
from pipeline.run.processes import launch
from pipeline.run.processes.team import Team


@dataclass(frozen=True)
class Context:
    config: ConfigDict
    group: DataParallel
    device: torch.device
    log_to: Callable[[Path], None]

    @property
    def team(self) -> Team:
        return Team.of(self.group)


@contextlib.contextmanager
def entered(config: ConfigDict) -> Iterator[Context]:
    config = building.resolve(config)
    group, device = launch.init_distributed(config.device, config.parallel.timeout_seconds)
    with (
        console.speaking(config.log.verbosity, leads=group.rank == 0) as log_to,
        launch.explaining_lost_peers(group),
        _deterministic() if config.deterministic else contextlib.nullcontext(),
    ):
        yield Context(config, group, device, log_to)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    previous = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(previous)
