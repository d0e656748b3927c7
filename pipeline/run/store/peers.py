"""The processes that read or write one checkpoint together, and how they agree on the outcome."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline.core.errors import InputError, RunError
from pipeline.core.parallel import DataParallel
from pipeline.run.processes import exchange

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """The default is a process that works alone. Otherwise, every process must make each call."""

    rank: int = 0
    size: int = 1
    channel: Any = None
    """A Gloo process group."""

    @classmethod
    def of(cls, group: DataParallel) -> "Peers":
        return cls(group.rank, group.size, exchange.host_group()) if group.size > 1 else cls()

    def for_thread(self) -> "Peers":
        """The same processes on a new channel, since two threads cannot share one. `close` frees it."""
        if self.size == 1:
            return self
        timeout = self.channel._get_backend(torch.device("cpu")).options._timeout
        return Peers(self.rank, self.size, dist.new_group(backend="gloo", timeout=timeout))

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group(self.channel)

    def each(self, action: Callable[[], T]) -> list[T]:
        """Runs `action` on every process. All get the results by rank, or the error of the lowest rank."""
        if self.size == 1:
            return [action()]
        outcome: tuple[T | None, Exception | None]
        try:
            outcome = action(), None
        except (InputError, RunError, OSError) as error:
            outcome = None, error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, group=self.channel)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 alone. All get its result, or its error."""
        results: list[Any] = self.each(action if self.rank == 0 else lambda: None)  # type: ignore[arg-type,return-value]
        return results[0]


ALONE = Peers()
