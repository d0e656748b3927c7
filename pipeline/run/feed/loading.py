"""Batches for the loop: read in worker processes, encoded, and moved to the device."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import torch
from ml_collections import ConfigDict
from torch.utils.data import IterableDataset, default_collate

from pipeline.core.batches import MicroBatches, map_tensors, to_device
from pipeline.core.errors import InputError
from pipeline.core.parallel import DataParallel
from pipeline.core.rng import derive_seed
from pipeline.core.state import TrainState
from pipeline.core.steps import apply_model
from pipeline.core.task import Batch, Task
from pipeline.data import order
from pipeline.run.feed.workers import read_all, run_jobs
from pipeline.run.loop import solver
from pipeline.run.processes.team import Team


def collate(task: Task, examples: list[Any]) -> Batch:
    return (task.collate_fn or default_collate)(examples)


def read_example(split: Any, index: int) -> Any:
    """An example outside training: the same on every visit."""
    order.seed_generators("evaluation", index)
    return split[index]


def training_parts(
    task: Task, config: ConfigDict, group: DataParallel, numbers: range, pin: bool = False
) -> Generator[list[Batch], None, None]:
    """For each batch number, this process's collated share of each micro-batch."""
    split, ranges = task.splits["train"], solver.own_ranges(config, group)
    seed, batch_size = config.seed, config.data.batch_size
    if isinstance(split, IterableDataset):
        return _streamed_parts(task, config, ranges, numbers)
    sampling = order.Order(len(split), batch_size, seed, task.sizes)

    def read(number: int) -> list[Batch]:
        indices, parts = sampling.batch(number), []
        for start, stop in ranges:
            examples = []
            for place in range(start, stop):
                order.seed_generators("training", seed, number * batch_size + place)
                examples.append(split[indices[place]])
            parts.append(collate(task, examples))
        return parts

    return run_jobs(read, numbers, config.data.num_workers, pin)


def _streamed_parts(
    task: Task, config: ConfigDict, ranges: Sequence[tuple[int, int]], numbers: range
) -> Generator[list[Batch], None, None]:
    def passes() -> Generator[Any, None, None]:
        for number in itertools.count():
            seeds = torch.Generator().manual_seed(derive_seed("stream", config.seed, numbers.start, number))
            empty = True
            for example in read_all(task.splits["train"], config.data.num_workers, generator=seeds):
                empty = False
                yield example
            if empty:
                raise InputError(
                    "The training data set yields no examples. It must start anew on each iter()."
                )

    with contextlib.closing(passes()) as stream:
        for number in numbers:
            with order.generators_kept():
                order.seed_generators("stream", config.seed, number)
                examples = list(itertools.islice(stream, config.data.batch_size))
                parts = [collate(task, examples[start:stop]) for start, stop in ranges]
            yield parts


def training_batches(
    state: TrainState, config: ConfigDict, steps: range, *, bucketed: bool = False
) -> Generator[Batch, None, None]:
    """The batch of each step, on the device. `state` lends its frozen weights to `Task.encode_fn`.

    Only a compiled step gains from padding to fixed shapes, and asks for `bucketed` batches.
    """
    task, recurrence = state.task, state.task.recurrence
    if bucketed and task.bucket_fn:
        task = dataclasses.replace(task, collate_fn=task.bucket_fn)
    windows = recurrence.windows if recurrence else 1
    numbers = range(steps.start // windows, -(-steps.stop // windows))
    source = training_parts(task, config, state.settings.parallel, numbers, pin=state.device.type == "cuda")
    with contextlib.closing(source):
        for number, collated in zip(numbers, source, strict=True):
            parts: Sequence[Batch] = [encode(state, part) for part in collated]
            if bucketed and task.align_fn and len(parts) > 1:
                parts = task.align_fn(parts)
            for step in range(max(number * windows, steps.start), min((number + 1) * windows, steps.stop)):
                cut = recurrence.window_fn if recurrence else None
                window = [cut(part, step % windows) for part in parts] if cut else parts
                yield _move(window[0] if len(window) == 1 else MicroBatches(window), state.device)


def evaluation_batch_size(config: ConfigDict) -> int:
    return config.data.eval_batch_size or max(config.data.batch_size // config.train.accum_steps, 1)


def evaluation_batches(
    state: TrainState, split: Any, config: ConfigDict, team: Team, with_examples: bool = False
) -> Generator[tuple[list[Any], Batch] | None, None, None]:
    """One item a round: this process's next (examples, batch), or None when the round has none for it.

    Batch n goes to rank n mod size, so the batches are the same whatever the number of processes.
    """
    task, size = state.task, evaluation_batch_size(config)

    def pack(examples: list[Any]) -> tuple[list[Any], Batch] | None:
        return (examples if with_examples else [], collate(task, examples)) if examples else None

    def read(turn: int) -> tuple[list[Any], Batch] | None:
        start = (turn * team.size + team.rank) * size
        return pack([read_example(split, index) for index in range(start, min(start + size, len(split)))])

    if isinstance(split, IterableDataset):
        source = (pack(chunk[team.rank * size :][:size]) for chunk in _chunks(split, size * team.size))
    else:
        turns = range(-(-len(split) // (size * team.size)))
        source = run_jobs(read, turns, config.data.num_workers, pin=state.device.type == "cuda")
    with contextlib.closing(source):
        for item in source:
            yield None if item is None else (item[0], _move(encode(state, item[1]), state.device))


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def prepare(state: TrainState) -> None:
    if state.task.prepare_fn:
        with torch.no_grad():
            apply_model(state, state.task.prepare_fn)


def encode(state: TrainState, batch: Batch) -> Batch:
    if state.task.encode_fn is None:
        return batch
    with torch.no_grad():
        return apply_model(state, state.task.encode_fn, batch)


def _move(batch: Batch, device: torch.device) -> Batch:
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
