"""Digests of examples and of data files, which do not depend on where the data lies."""

import dataclasses
import functools
import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, strided

from pipeline.core.raw import raw_bytes

_FILES_BUDGET_BYTES = 2**28
_LEAST_FILE_BYTES = 2**12
_LONGEST_PATH = 4096


class KnownFiles(Sequence[Path]):
    """Files whose digest may be known without listing them or reading them."""

    def __init__(self, list_fn: Callable[[], list[Path]], digest_fn: Callable[[], str]) -> None:
        self._list_fn, self.digest_fn = functools.cache(list_fn), digest_fn

    def __len__(self) -> int:
        return len(self._list_fn())

    def __getitem__(self, index: Any) -> Any:
        return self._list_fn()[index]


def files_digest(paths: Sequence[str | os.PathLike[str]]) -> str:
    """Covers each file's size and content. Of a large set, it reads a piece from the middle of each."""
    if isinstance(paths, KnownFiles):
        return paths.digest_fn()
    distinct = list(dict.fromkeys(paths))
    share = max(_FILES_BUDGET_BYTES // max(len(distinct), 1), _LEAST_FILE_BYTES)
    digest = hashlib.sha256()
    for path in distinct:
        digest.update(_file_summary(path, share))
    return digest.hexdigest()[:32]


def _file_summary(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            piece = os.pread(file.fileno(), min(size, limit), max(size - limit, 0) // 2)
    except (FileNotFoundError, IsADirectoryError):  # The task's reader reports it, with its record.
        return b"missing;"
    return b"%d:%d;" % (size, zlib.crc32(piece))


def examples_digest(examples: Iterable[Any], max_bytes: float = float("inf"), least: int = 0) -> str:
    """Covers numbers, text, arrays and images. Past `least` examples, it stops once `max_bytes` are read."""
    digest, size = hashlib.sha256(), 0
    for count, example in enumerate(examples, start=1):
        for piece in _content(example):
            digest.update(b"%d:%d;" % (len(piece), zlib.crc32(piece)))
            size += len(piece)
        if count >= least and size >= max_bytes:
            break
    return digest.hexdigest()[:32]


def _content(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, str | os.PathLike):
        text = str(value)
        # A file's name stands for the file, which may move.
        is_file = os.sep in text and len(text) < _LONGEST_PATH and os.path.isfile(text)  # noqa: PTH113
        yield _file_summary(text, 2**20) if is_file else text.encode(errors="surrogatepass")
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, Tensor):
        yield raw_bytes(value) if value.layout == strided and not value.is_nested else b""
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from _content(value.tolist())
    elif isinstance(value, np.ndarray | np.generic | Image.Image):
        yield value.tobytes()
    elif isinstance(value, int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _content([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _content(item)
    elif dataclasses.is_dataclass(value):
        yield from _content([getattr(value, field.name) for field in dataclasses.fields(value)])
