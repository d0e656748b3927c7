"""From examples to a batch on the device: what training and evaluation share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from ml_collections import ConfigDict
from torch.utils.data import default_collate

from pipeline.core.batch_plan import BatchPlan
from pipeline.core.batches import map_tensors, to_device
from pipeline.core.parallel import DataParallel
from pipeline.core.rng import derive_seed
from pipeline.core.state import TrainState
from pipeline.core.steps import apply_model
from pipeline.core.task import Batch, Task
from pipeline.data import order
from pipeline.data.padding import batch_plan


@dataclass(frozen=True)
class Feed:
    """All that loading needs of a config."""

    plan: BatchPlan
    seed: int
    num_workers: int
    eval_batch_size: int

    @classmethod
    def of(cls, config: ConfigDict, group: DataParallel | None = None) -> "Feed":
        data, plan = config.data, batch_plan(config, group)
        usual = max(plan.batch_size // plan.accum_steps, 1)
        return cls(plan, config.seed, data.num_workers, data.eval_batch_size or usual)


def collate(task: Task, examples: list[Any], *, training: bool = False, **more: Any) -> Batch:
    return ((None if training else task.eval_collate_fn) or task.collate_fn or default_collate)(
        examples, **more
    )


def asks_for(fn: Callable[..., Any] | None, name: str) -> bool:
    """Whether one of a task's functions has a keyword-only argument of that name for the loop to fill."""
    try:
        argument = inspect.signature(fn).parameters.get(name) if fn else None
    except ValueError:  # A built-in function, such as torch.stack, has no signature.
        return False
    return bool(
        argument
        and argument.kind is argument.KEYWORD_ONLY
        and (argument.default is argument.empty or argument.default is None)
    )


def read_example(split: Any, index: int) -> Any:
    """An example outside training: the same on every visit."""
    order.seed_generators("evaluation", index)
    return split[index]


def prepare(state: TrainState) -> None:
    if state.task.prepare_fn:
        with torch.no_grad():
            apply_model(state, state.task.prepare_fn)


def encode(state: TrainState, batch: Batch, *key: int | str) -> Batch:
    """`Task.encode_fn`. Any noise that it draws is a function of `key`."""
    if state.task.encode_fn is None:
        return batch
    with torch.no_grad(), order.generators_seeded("encode", *key):
        return apply_model(state, state.task.encode_fn, batch, seed=derive_seed("encode", *key))


def move(batch: Batch, device: torch.device) -> Batch:
    if device.type != "cuda":
        return batch
    # The host runs ahead of the GPU, so a copy on another stream overlaps the step before it.
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        batch = to_device(batch, device)
    computing.wait_stream(copying)
    map_tensors(lambda tensor: tensor.record_stream(computing), batch)
    return batch


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
