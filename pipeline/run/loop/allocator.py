"""Tunes glibc's allocator, which holds every CPU tensor. With another C library, nothing changes."""

import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Iterator

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Of `mallopt`.
_LARGEST_POOLED = 32 * 2**20  # Where glibc's own threshold ends up. Larger blocks would fragment the heap.
_NEVER = 2**31 - 1
_MEMORY_MARKS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Otherwise a step's activations go back to the system, and the next step faults each page in again."""
    chosen_by_user = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    library = None if chosen_by_user else _glibc()
    if library:
        library.mallopt(_MMAP_THRESHOLD, _LARGEST_POOLED)
        library.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        if library:
            library.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_POOLED)


def release_freed_memory() -> None:
    gc.collect()
    if library := _glibc():
        library.malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(mark in str(error) for mark in _MEMORY_MARKS)
    )


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
