"""Computes items ahead, in order, in a DataLoader's worker processes."""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset, get_worker_info

from pipeline.core.errors import InputError
from pipeline.core.raw import raw_bytes
from pipeline.run.processes import signals

_MAX_COPIED_BYTES = 2**16


def run_jobs(
    fn: Callable[[int], Any], numbers: range, workers: int, pin: bool = False
) -> Generator[Any, None, None]:
    """`fn(number)` for each number."""
    workers = min(workers, len(numbers))
    if not (workers or pin):
        return (fn(number) for number in numbers)
    return read_all(_Jobs(fn), workers, sampler=numbers, pin_memory=pin, generator=torch.Generator())


def read_all(source: Dataset[Any], workers: int, **options: Any) -> Generator[Any, None, None]:
    """The data set's items. An InputError among them is raised. `options` go to the DataLoader."""
    if workers:  # Workers inherit the task's closures, which no other way of starting them could pickle.
        options["multiprocessing_context"] = "fork"
    loader = DataLoader(source, batch_size=None, collate_fn=_for_sending, num_workers=workers, **options)
    with signals.shielding_children():
        iterator = iter(loader)
    try:
        for item in iterator:
            if isinstance(item, InputError):
                raise item
            yield item
    finally:
        if workers:
            iterator._shutdown_workers()  # type: ignore[attr-defined]
            for worker in iterator._workers:  # type: ignore[attr-defined]
                worker.kill()  # One that is busy would ignore the SIGTERM that torch sends it.


def explain_death(error: Exception) -> str | None:
    """A message for torch's report that a worker has died, which may come in the middle of anything."""
    if not (isinstance(error, RuntimeError) and re.search(r"DataLoader worker \(pid", str(error))):
        return None
    return (
        f"{str(error).splitlines()[0].strip()}\nA worker is usually killed for lack of memory or of space in "
        "/dev/shm: try a lower data.num_workers. The same command resumes from the last checkpoint."
    )


@dataclass
class _Jobs(Dataset[Any]):
    """Calls a function of a number in a worker. An InputError returns as a value, with no traceback."""

    fn: Callable[[int], Any]

    def __getitem__(self, number: int) -> Any:
        try:
            return self.fn(number)
        except InputError as error:
            return InputError(str(error))


def _for_sending(item: Any) -> Any:
    """Torch would give each tensor shared memory and a socket handshake, which a small one does not repay."""
    if get_worker_info() is None:
        return item
    return pytree.tree_map(lambda leaf: _Copied(leaf) if _is_small(leaf) else leaf, item)


def _is_small(leaf: Any) -> bool:
    plain = type(leaf) is Tensor and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested
    return plain and not leaf.requires_grad and leaf.is_contiguous() and 0 < leaf.nbytes <= _MAX_COPIED_BYTES


@dataclass
class _Copied:
    """Travels as bytes, and arrives as the tensor."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        tensor = self.tensor
        return _arrive, (bytearray(raw_bytes(tensor)), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _arrive(
    content: bytearray, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
) -> Tensor:
    # The clone is aligned as any tensor is. Kernels may round differently on memory that is not.
    return torch.frombuffer(content, dtype=dtype).clone().as_strided(shape, stride)
