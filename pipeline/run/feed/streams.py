"""An iterable data set as one endless sequence of examples, with a position that a checkpoint can hold.

A stream is read in chunks. The position is the chunk in use: the stream's state before it, how many examples
came before it, and its digest. Resuming loads that state and reads the chunk again. If that gives another
digest, as it does with a shuffle buffer, or if there is no state, the pass is read again from its start.
"""

import base64
import contextlib
import copy
import io
import itertools
import logging
import pickle
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from pipeline.core.errors import InputError
from pipeline.core.rng import derive_seed
from pipeline.data import digests, order, streams
from pipeline.run.feed.workers import read_all

log = logging.getLogger(__name__)

_DIGEST_BYTES = 2**20


class Mark(NamedTuple):
    """Where a chunk starts."""

    pass_number: int
    before: int
    """The examples that its reader has drawn earlier in this pass."""
    state: Any
    digest: str


class Chunk(NamedTuple):
    mark: Mark
    examples: list[Any]
    ends_pass: bool
    readers: int
    """How many workers share the stream: 1 unless the stream divides itself by `get_worker_info`."""


class Position(NamedTuple):
    marks: tuple[Mark | None, ...]
    """Each reader's latest chunk."""
    turn: int
    """The reader whose chunk is in use."""
    used: int
    in_workers: bool
    """A stream may order its examples differently in a worker, so a resumed run reads it as it was read."""

    def to_json(self) -> dict[str, Any]:
        marks = [mark and list(mark._replace(state=_encode(mark.state))) for mark in self.marks]
        return {**self._asdict(), "marks": marks}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Position":
        marks = [mark and Mark(*mark) for mark in values["marks"]]
        decoded = tuple(mark and mark._replace(state=_decode(mark.state)) for mark in marks)
        return cls(**{**values, "marks": decoded})


class Stream:
    """Takes chunks from its readers in turn. A pass ends when all of them have run out."""

    def __init__(self, source: Any, seed: int, chunk_size: int, workers: int, start: Position | None) -> None:
        self._source, self._seed, self._chunk_size, self._workers = source, seed, chunk_size, workers
        self._in_workers = start.in_workers if start else workers > 0
        self._open = contextlib.ExitStack()
        self._readers: list[Iterator[Chunk]] = []
        self._chunks: list[Chunk | None] = []
        self._start, self._turn, self._used, self._pass_number = start, 0, 0, 0

    def take(self, count: int) -> list[Any]:
        if not self._readers:
            self._begin()
        examples: list[Any] = []
        while len(examples) < count:
            chunk = self._chunks[self._turn]
            more = chunk.examples[self._used :][: count - len(examples)] if chunk else []
            examples += more
            self._used += len(more)
            if not more:
                self._advance()
        return examples

    def position(self) -> Position | None:
        """None before the first example."""
        if not self._readers:
            return self._start
        return Position(
            tuple(chunk.mark if chunk else None for chunk in self._chunks),
            self._turn,
            self._used,
            self._in_workers,
        )

    def close(self) -> None:
        self._open.close()

    def _begin(self) -> None:
        if self._start is None:
            # Only the first chunk shows whether the stream divides itself among workers.
            first = next(self._add_reader(0, max(self._workers, 1), None))
            self._chunks = [first, *[None] * (first.readers - 1)]
            for index in range(1, first.readers):
                self._add_reader(index, first.readers, None)
            return
        marks, self._turn, self._used, _ = self._start
        readers = [self._add_reader(index, len(marks), mark) for index, mark in enumerate(marks)]
        self._chunks = [next(reader) if mark else None for reader, mark in zip(readers, marks, strict=True)]
        self._pass_number = max(mark.pass_number for mark in marks if mark)
        if any(c and m and c.mark.digest != m.digest for c, m in zip(self._chunks, marks, strict=True)):
            log.warning(
                "The stream does not give the examples that it gave before the run stopped, so resuming is "
                "inexact. Has its data changed, or does it shuffle without a seed?"
            )

    def _add_reader(self, index: int, count: int, mark: Mark | None) -> Iterator[Chunk]:
        reader = _Reader(self._source, self._seed, self._chunk_size, index, count, mark)
        chunks = read_all(reader, 1, generator=torch.Generator()) if self._in_workers else reader.chunks()
        self._readers.append(self._open.enter_context(contextlib.closing(chunks)))
        return chunks

    def _advance(self) -> None:
        ended = [bool(c and c.ends_pass and c.mark.pass_number == self._pass_number) for c in self._chunks]
        if all(ended):
            if not any(chunk and (chunk.mark.before or chunk.examples) for chunk in self._chunks):
                raise InputError(
                    "The training data set yields no examples. It must start anew on each iter()."
                )
            self._pass_number, self._turn = self._pass_number + 1, 0
        else:
            following = [(self._turn + ahead) % len(ended) for ahead in range(1, len(ended) + 1)]
            self._turn = next(index for index in following if not ended[index])
        self._chunks[self._turn], self._used = next(self._readers[self._turn]), 0


@dataclass
class _WorkerInfo:
    """What `get_worker_info` gives a stream. It notes whether the stream asks how many workers there are."""

    id: int
    count: int
    seed: int
    dataset: Any
    asked: bool = False

    @property
    def num_workers(self) -> int:
        self.asked = True
        return self.count


@dataclass
class _Reader(IterableDataset[Chunk | InputError]):
    """One worker's part of the stream, pass after pass."""

    source: Any
    seed: int
    size: int
    index: int
    count: int
    mark: Mark | None

    def __post_init__(self) -> None:
        self._info = _WorkerInfo(self.index, self.count, derive_seed(self.seed, self.index), self.source)

    def __iter__(self) -> Iterator[Chunk | InputError]:
        assert get_worker_info() is not None
        torch_worker._worker_info = self._info  # type: ignore[assignment]
        try:
            yield from self.chunks()
        except InputError as error:
            yield InputError(str(error))

    def chunks(self) -> Generator[Chunk, None, None]:
        self._use_fresh_copy()
        if self.mark:
            yield from self._resumed_pass(self.mark)
        for number in itertools.count(self.mark.pass_number + 1 if self.mark else 0):
            yield from self._pass(number)

    def _use_fresh_copy(self) -> None:
        self._info.dataset = streams.fresh(self.source)

    def _resumed_pass(self, mark: Mark) -> Iterator[Chunk]:
        if mark.state is not None and (mark.pass_number or mark.before):
            chunks = self._pass(mark.pass_number, mark)
            # Some streams refuse their own state. A fault of the data shows again when the pass is read.
            with contextlib.suppress(Exception):
                if (first := next(chunks)).mark.digest == mark.digest:
                    return itertools.chain([first], chunks)
            self._use_fresh_copy()
        if mark.before and not self.index:
            log.info("No state_dict brings the stream back to where it was, so it is read again up to there.")
        chunks = self._pass(mark.pass_number)
        return itertools.dropwhile(
            lambda chunk: chunk.mark.before < mark.before and not chunk.ends_pass, chunks
        )

    def _pass(self, number: int, start: Mark | None = None) -> Iterator[Chunk]:
        stream = self._info.dataset
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(number)
        if start:
            stream.load_state_dict(copy.deepcopy(start.state))
        iterator, before = None, start.before if start else 0
        while True:
            state = start.state if start and iterator is None else _state_of(stream)
            # All readers begin a pass alike, since that is where a stream shuffles its files.
            with order.generators_seeded("stream", self.seed, number, before, self.index if before else 0):
                iterator = iter(stream) if iterator is None else iterator
                examples = list(itertools.islice(iterator, self.size))
            if not self._info.asked:
                self._info.count = 1
            mark = Mark(number, before, state, digests.examples_digest(examples, _DIGEST_BYTES, least=4))
            yield Chunk(mark, examples, len(examples) < self.size, self._info.count)
            if len(examples) < self.size:
                return
            before += self.size


def _state_of(stream: Any) -> Any:
    return copy.deepcopy(stream.state_dict()) if streams.is_stateful(stream) else None


def _encode(state: Any) -> str | None:
    """torch's own format as text, or None for a state that only running its code could restore."""
    if state is None:
        return None
    content = io.BytesIO()
    try:
        torch.save(state, content)
        text = base64.b64encode(content.getvalue()).decode()
        _decode(text)
    except (pickle.PickleError, TypeError, AttributeError):
        return None
    return text


def _decode(text: str | None) -> Any:
    return None if text is None else torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
