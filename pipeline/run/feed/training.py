"""The batch of each training step."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from pipeline.core.batches import MicroBatches
from pipeline.core.parallel import DataParallel
from pipeline.core.rng import derive_seed
from pipeline.core.state import TrainState
from pipeline.core.task import Batch, Task
from pipeline.data import digests, order
from pipeline.run.feed import loading, tensor_splits
from pipeline.run.feed.loading import Feed
from pipeline.run.feed.streams import Position, Stream
from pipeline.run.feed.workers import run_jobs
from pipeline.run.processes import exchange

log = logging.getLogger(__name__)

StoredPositions = Sequence[Mapping[str, Any]]


class TrainingBatches:
    """Reads ahead for `steps`. Only a compiled step gains from padding to fixed shapes, and is `bucketed`."""

    def __init__(
        self,
        state: TrainState,
        feed: Feed,
        steps: range,
        *,
        bucketed: bool = False,
        positions: StoredPositions = (),
    ) -> None:
        """`positions` is what `stream_positions` gave at the first of the steps."""
        task = state.task
        if bucketed and task.bucket_fn:
            task = dataclasses.replace(task, collate_fn=task.bucket_fn)
        self._task, self._feed, self._step, self._bucketed = task, feed, steps.start, bucketed
        self._windows = task.recurrence.windows if task.recurrence else 1
        self._parts: Sequence[Batch] = ()
        numbers = range(steps.start // self._windows, -(-steps.stop // self._windows))
        self._streamed = None
        if isinstance(task.splits["train"], IterableDataset):
            self._streamed = _StreamedBatches(task, feed, positions)
            self._source = self._streamed.parts(numbers)
        else:
            self._source = sampled_parts(task, feed, numbers, pin=state.device.type == "cuda")

    def next(self, state: TrainState) -> Batch:
        """The next step's batch, on the device. `state` lends its weights to `Task.encode_fn`."""
        task, (number, window) = self._task, divmod(self._step, self._windows)
        if not (window and self._parts):
            key = "training", self._feed.seed, number, self._feed.plan.group.rank
            self._parts = [loading.encode(state, part, *key, i) for i, part in enumerate(next(self._source))]
            if self._bucketed and task.align_fn and len(self._parts) > 1:
                self._parts = task.align_fn(self._parts)
        self._step += 1
        cut = task.recurrence.window_fn if task.recurrence else None
        parts = [cut(part, window) for part in self._parts] if cut else self._parts
        return loading.move(parts[0] if len(parts) == 1 else MicroBatches(parts), state.device)

    def stream_positions(self) -> StoredPositions:
        """Where a stream's next step starts, as JSON. All processes must call it. Other data needs none."""
        if self._streamed is None:
            return []
        return self._streamed.positions(repeat_last=bool(self._step % self._windows and self._parts))

    def close(self) -> None:
        self._source.close()


def training_batches(
    state: TrainState, feed: Feed, steps: range, *, bucketed: bool = False
) -> Generator[Batch, None, None]:
    """The batches of some steps, for a state that does not change."""
    with contextlib.closing(TrainingBatches(state, feed, steps, bucketed=bucketed)) as batches:
        for _ in steps:
            yield batches.next(state)


def sampled_parts(
    task: Task, feed: Feed, numbers: range, pin: bool = False
) -> Generator[list[Batch], None, None]:
    """For each batch number, this process's collated share of each micro-batch."""
    split, ranges, batch_size = task.splits["train"], feed.plan.own_ranges, feed.plan.batch_size
    sampling = order.Order(len(split), batch_size, feed.seed, task.sizes, task.sample_weights)
    sizes = task.sizes if loading.asks_for(task.collate_fn, "sizes") else None
    gather = None if task.collate_fn else tensor_splits.gather_fn(split)

    def read_rows(number: int) -> list[Batch]:
        assert gather is not None
        indices = sampling.batch(number)
        return [gather(indices[start:stop]) for start, stop in ranges]

    @order.generators_kept()
    def read(number: int) -> list[Batch]:
        indices, parts = sampling.batch(number), []
        more = {} if sizes is None else {"sizes": [sizes[index] for index in indices]}
        for start, stop in ranges:
            examples = []
            for place in range(start, stop):
                order.seed_generators("training", feed.seed, number * batch_size + place)
                examples.append(split[indices[place]])
            parts.append(loading.collate(task, examples, training=True, **more))
        return parts

    return run_jobs(read_rows if gather else read, numbers, feed.num_workers, pin)


def stream_shares(stream: Any, processes: int) -> int:
    """A new run divides a stream into a share for each process if its shards allow it, or else not."""
    shards = getattr(stream, "num_shards", None) if hasattr(stream, "shard") else None
    return processes if shards and shards % processes == 0 else 1


class _StreamedBatches:
    """Batches from the shares of a stream. Share n fills the rows that process n of as many would have.

    A run keeps the number of shares that it began with. With that many processes each reads only its own;
    with any other number, each reads all of them and keeps its rows.
    """

    def __init__(self, task: Task, feed: Feed, stored: StoredPositions) -> None:
        self._task, self._feed, group, split = task, feed, feed.plan.group, task.splits["train"]
        self._count = len(stored) or stream_shares(split, group.size)
        self._streams = {
            share: Stream(
                split.shard(self._count, share) if self._count > 1 else split,
                derive_seed(feed.seed, share),
                feed.plan.batch_size,
                feed.num_workers,
                Position.from_json(stored[share]) if stored else None,
            )
            for share in ([group.rank] if self._count == group.size else range(self._count))
        }
        self._previous = self._positions()

    def parts(self, numbers: range) -> Generator[list[Batch], None, None]:
        plan = self._feed.plan
        with contextlib.ExitStack() as opened:
            for stream in self._streams.values():
                opened.callback(stream.close)
            for number in numbers:
                self._previous = self._positions()
                rows = self._next_rows()
                if number == numbers.start and self._count != plan.group.size:
                    self._warn_unless_all_read_alike(rows)
                with order.generators_seeded("collate", self._feed.seed, number, plan.group.rank):
                    shares = [[rows[place] for place in range(*bounds)] for bounds in plan.own_ranges]
                    parts = [loading.collate(self._task, share, training=True) for share in shares]
                yield parts

    def positions(self, repeat_last: bool) -> StoredPositions:
        own = self._previous if repeat_last else self._positions()
        encoded = {share: position.to_json() for share, position in own.items() if position}
        merged = {
            k: v
            for part in reversed(exchange.gather(self._feed.plan.group, encoded))
            for k, v in part.items()
        }
        return [merged[share] for share in sorted(merged)]

    def _positions(self) -> dict[int, Position | None]:
        return {share: stream.position() for share, stream in self._streams.items()}

    def _next_rows(self) -> dict[int, Any]:
        """Examples by their place in the whole batch."""
        rows: dict[int, Any] = {}
        for share, stream in self._streams.items():
            plan = dataclasses.replace(self._feed.plan, group=DataParallel(share, self._count))
            places = list(itertools.chain.from_iterable(itertools.starmap(range, plan.own_ranges)))
            rows.update(zip(places, stream.take(len(places)), strict=True))
        return rows

    def _warn_unless_all_read_alike(self, rows: Mapping[int, Any]) -> None:
        if len(set(exchange.gather(self._feed.plan.group, digests.examples_digest(rows.values())))) > 1:
            log.warning(
                "The processes read different examples from the stream, and each keeps only its own rows. "
                "Do not divide a stream by rank yourself, and give its shuffling a seed."
            )
