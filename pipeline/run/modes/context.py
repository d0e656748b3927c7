"""What every mode sets up first: the other processes, the device and the console."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from ml_collections import ConfigDict

from pipeline.core.parallel import DataParallel
from pipeline.core.task import Request, Task
from pipeline.run.config import building
from pipeline.run.feed.loading import Feed
from pipeline.run.logs import console
from pipeline.run.loop.scoring import Scorer
from pipeline.run.processes import launch
from pipeline.run.store import source_settings
from pipeline.run.store.rundir import RunDir


@dataclass(frozen=True)
class Context:
    config: ConfigDict
    device: torch.device
    feed: Feed
    log_to: Callable[[Path], None] = lambda path: None

    @property
    def group(self) -> DataParallel:
        return self.feed.plan.group

    @property
    def scorer(self) -> Scorer:
        return Scorer.of(self.config, self.feed)

    def build_task(self, request: Request) -> Task:
        request = dataclasses.replace(request, plan=self.feed.plan, device=self.device)
        return building.build_task(self.config, request)


@contextlib.contextmanager
def run_context(config: ConfigDict, run: RunDir | None = None) -> Iterator[Context]:
    """`run` is the one that is opened or continued, if it is known."""
    config = source_settings.adopt(building.resolve(config), run.path if run else None)
    group, device = launch.init_distributed(config.device, config.parallel.timeout_seconds)
    with (
        console.console_logging(config.log.verbosity, is_main=group.is_main) as log_to,
        launch.explaining_lost_peers(group),
        _deterministic() if config.deterministic else contextlib.nullcontext(),
        _tf32(config.tf32 == "on") if config.tf32 != "auto" else contextlib.nullcontext(),
    ):
        yield Context(config, device, Feed.of(config, group), log_to)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    previous = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(previous)


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    products, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous = products.allow_tf32, cudnn.allow_tf32
    products.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        products.allow_tf32, cudnn.allow_tf32 = previous
