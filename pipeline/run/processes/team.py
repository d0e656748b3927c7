"""The processes of one job, as the loop sees them: small exchanges on the host."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline.core.errors import InputError, RunError
from pipeline.core.parallel import DataParallel

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, parallel: DataParallel) -> "Team":
        return cls(parallel.rank, parallel.size)

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=host_group())
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any process raised it."""
        if self.size == 1:
            return list(flags)
        raised = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(raised, group=host_group())
        return raised.bool().tolist()

    def by_leader(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 alone. All get its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = action()
            except (InputError, RunError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, group=host_group())
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


def host_group() -> Any:
    """A Gloo group, so that these exchanges neither wait for a GPU nor hang with it."""
    return _host_group(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    if dist.get_backend(world) == "gloo":
        return world
    return dist.new_group(backend="gloo", timeout=world._get_backend(torch.device("cuda")).options._timeout)
