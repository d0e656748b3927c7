"""Small exchanges of Python values between the processes of a job. Every process must make each call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline.core import parallel
from pipeline.core.errors import InputError, RunError
from pipeline.core.parallel import DataParallel

T = TypeVar("T")
_REASON = "an exchange of results"


def gather(group: DataParallel, value: T) -> list[T]:
    """Every process's value, by rank."""
    if group.size == 1:
        return [value]
    parallel.meet(_REASON)
    values: list[Any] = [None] * group.size
    dist.all_gather_object(values, value, group=host_group())
    return values


def any_of(group: DataParallel, *flags: bool) -> list[bool]:
    """For each flag, whether any process raised it."""
    if group.size == 1:
        return list(flags)
    parallel.meet(_REASON)
    raised = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(raised, group=host_group())
    return raised.bool().tolist()


def on_main(group: DataParallel, action: Callable[[], T]) -> T:
    """Runs `action` on rank 0 alone. All get its result, or its error."""
    if group.size == 1:
        return action()
    outcome: list[Any] = [None, None]
    if group.is_main:
        try:
            outcome[0] = action()
        except (InputError, RunError, OSError) as error:
            outcome[1] = error
    parallel.meet(_REASON)
    dist.broadcast_object_list(outcome, 0, group=host_group())
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def host_group() -> Any:
    """A Gloo group, so that these exchanges neither wait for a GPU nor hang with it."""
    world = dist.group.WORLD
    return world if dist.get_backend(world) == "gloo" else _gloo_beside(world)


@functools.lru_cache(maxsize=1)
def _gloo_beside(world: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=world._get_backend(torch.device("cuda")).options._timeout)


def forget_groups() -> None:
    """A group's threads run until its last reference is gone, and abort a process that exits before."""
    _gloo_beside.cache_clear()
