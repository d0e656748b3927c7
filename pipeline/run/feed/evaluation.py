"""The batches of a split that is scored or predicted."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from pipeline.core.state import TrainState
from pipeline.core.task import Batch
from pipeline.data import order, streams
from pipeline.run.feed import loading, tensor_splits
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.workers import run_jobs


class EvalBatch(NamedTuple):
    number: int
    """Its place in the split, which selects any noise that is drawn for it."""
    examples: list[Any]
    batch: Batch


def evaluation_batches(
    state: TrainState, split: Any, feed: Feed, with_examples: bool = False
) -> Generator[EvalBatch | None, None, None]:
    """One item a round: this process's next batch, or None when the round has none for it.

    Batch n goes to rank n mod size, so the batches are the same whatever the number of processes.
    """
    group, size = feed.plan.group, feed.eval_batch_size
    plain = not (with_examples or state.task.collate_fn or state.task.eval_collate_fn)
    gather = tensor_splits.gather_fn(split) if plain else None

    def pack(number: int, examples: list[Any]) -> EvalBatch | None:
        if not examples:
            return None
        return EvalBatch(number, examples if with_examples else [], loading.collate(state.task, examples))

    @order.generators_kept()
    def read(turn: int) -> EvalBatch | None:
        number = turn * group.size + group.rank
        indices = range(number * size, min((number + 1) * size, len(split)))
        if gather and indices:
            return EvalBatch(number, [], gather(indices))
        return pack(number, [loading.read_example(split, index) for index in indices])

    def stream() -> Generator[EvalBatch | None, None, None]:
        chunks = _chunks(streams.fresh(split), size)
        for first in itertools.count(0, group.size):
            if not (in_round := list(itertools.islice(chunks, group.size))):
                return
            with order.generators_seeded("evaluation", first + group.rank):
                item = pack(first + group.rank, in_round[group.rank] if group.rank < len(in_round) else [])
            yield item

    if isinstance(split, IterableDataset):
        source = stream()
    else:
        turns = range(-(-len(split) // (size * group.size)))
        source = run_jobs(read, turns, feed.num_workers, pin=state.device.type == "cuda")
    with contextlib.closing(source):
        for item in source:
            yield None if item is None else on_device(state, item)


def on_device(state: TrainState, item: EvalBatch) -> EvalBatch:
    encoded = loading.encode(state, item.batch, "evaluation", item.number)
    return item._replace(batch=loading.move(encoded, state.device))


def _chunks(stream: Any, size: int) -> Iterator[list[Any]]:
    iterator = None
    for number in itertools.count():
        with order.generators_seeded("evaluation", "stream", number):
            iterator = iter(stream) if iterator is None else iterator
            chunk = list(itertools.islice(iterator, size))
        if not chunk:
            return
        yield chunk
