"""Decoded frames: cached on disk by content, and handed to the loop without filling its memory."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import logging
import math
import os
import tempfile
import weakref
from collections.abc import Generator, Iterable
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
import PIL
import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data import evidence
from pipeline.data.cache import FeatureCache, cache_folder
from pipeline.data.video import VideoInfo, probe_video
from pipeline.tasks.planning.camera import VIEW_AXIS, View
from pipeline.tasks.planning.segments import Segment

logger = logging.getLogger(__name__)

MAX_FRAMES = 36_000
IN_MEMORY_BYTES = 2**23
MAX_CACHED_BYTES = 2**28  # An entry passes through memory whole, so a longer segment is decoded each time.

_KEPT_BYTES = 2**26  # Short clips visit a small data set so often that reading its entries again would show.


class Frames:
    """uint8 frames of one size. Past `IN_MEMORY_BYTES` they lie in a nameless file, and are read by window.

    A loader's worker then sends only the file's descriptor, so batches that wait their turn take no memory.
    """

    def __init__(self, frames: Iterable[np.ndarray], folder: Path) -> None:
        file: IO[bytes] = io.BytesIO()
        self._count = 0
        for frame in frames:
            if isinstance(file, io.BytesIO) and file.tell() > IN_MEMORY_BYTES:
                content, file = file.getvalue(), _nameless_file(folder)
                file.write(content)
            file.write(np.ascontiguousarray(frame).data)
            self._count, self._shape = self._count + 1, frame.shape
        file.flush()
        self._adopt(file)

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, stop: int) -> Tensor:
        """[stop - start, height, width, 3]"""
        frames = np.empty((stop - start, *self._shape), np.uint8)
        self._file.seek(start * frames[0].nbytes)
        if self._file.readinto(frames.data) != frames.nbytes:  # type: ignore[attr-defined]
            raise IndexError(f"Frames {start} to {stop} are not among these {self._count}.")
        return torch.from_numpy(frames)

    def __getstate__(self) -> tuple[Any, ...]:
        held = self._file if isinstance(self._file, io.BytesIO) else reduction.DupFd(self._file.fileno())
        return self._count, self._shape, held

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._count, self._shape, held = state
        self._adopt(held if isinstance(held, io.BytesIO) else os.fdopen(held.detach(), "rb"))

    def _adopt(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, file.close)


class Decoder:
    """Gives a segment's frames as the network sees them."""

    def __init__(self, view: View, cache_dir: str, cache_gb: float) -> None:
        self._view, self._folder, self._caches = view, cache_folder(cache_dir), cache_gb > 0
        stage = _digest([dataclasses.asdict(view), av.__version__, PIL.__version__])
        self._cache = FeatureCache(self._folder, f"planning-frames-{stage}", cache_gb, _KEPT_BYTES)
        self._axes: dict[Segment, float | None] = {}

    def mirror_axis(self, segment: Segment) -> float | None:
        """Where straight ahead lies in the segment's frames, as a share of their width; None if outside."""
        if self._view.camera:
            return VIEW_AXIS
        if segment not in self._axes:
            self._axes[segment] = _vanishing_column(segment)
        return self._axes[segment]

    def cached_bytes(self, segment: Segment) -> int:
        """The size of a labelled segment's cache entry, or 0 if it is too long to get one."""
        frame = 3 * math.prod(self._view.size)
        return (segment.length + 1) * frame if segment.length * frame <= MAX_CACHED_BYTES else 0

    def part(self, segment: Segment, start: int, stop: int) -> Frames:
        """Frames `start` to `stop` of a labelled segment."""
        width, height = self._view.size
        if not self._caches or not self.cached_bytes(segment):
            # It is decoded to its end all the same: only then is a lost frame noticed.
            wanted = (image for place, (_, image) in enumerate(segment.images()) if start <= place < stop)
            return Frames(map(self._view, wanted), self._folder)

        def decode() -> dict[str, Tensor]:
            frames = np.empty((segment.length + 1, height, width, 3), np.uint8)
            for place, (_, image) in enumerate(segment.images()):
                if place < len(frames):
                    frames[place] = self._view(image)
            return {"frames": torch.from_numpy(frames)}

        key = _digest([segment.length, *(_content_key(*_signature(path)) for path in segment.files)])
        return Frames(self._cache.fetch(key, decode)["frames"][start:stop].numpy(), self._folder)

    def whole(self, segment: Segment) -> tuple[Frames, list[int]]:
        """All frames, with their numbers in the file. Prediction visits them once, so none is cached."""
        numbers: list[int] = []

        def decode() -> Generator[np.ndarray, None, None]:
            for number, image in itertools.islice(segment.images(), MAX_FRAMES + 1):
                numbers.append(number)
                yield self._view(image)

        frames = Frames(decode(), self._folder)
        check_length(segment.files[0], len(frames))
        return frames, numbers


class Prober:
    """`probe_video`, remembered by the file's path, size and time: counting frames reads all of it."""

    def __init__(self, cache_dir: str, cache_gb: float) -> None:
        self._cache = FeatureCache(cache_folder(cache_dir), "planning-videos", cache_gb)

    def __call__(self, path: Path) -> VideoInfo:
        def probe() -> dict[str, Tensor]:
            values = [value or 0 for value in dataclasses.astuple(probe_video(path))]
            return {"info": torch.tensor(values, dtype=torch.float64)}

        evidence.note_file(path)
        width, height, frames, rate, cut = self._cache.fetch(_digest(_signature(path)), probe)[
            "info"
        ].tolist()
        return VideoInfo(int(width), int(height), int(frames), rate or None, bool(cut))


def check_length(path: Path, frames: float) -> None:
    if frames < 2:
        raise InputError(f"{path} is too short: the network needs two frames, at the rate of its training.")
    if frames > MAX_FRAMES:
        raise InputError(f"{path} gives more than {MAX_FRAMES:,} frames, the limit. Cut it into parts.")


def _vanishing_column(segment: Segment) -> float | None:
    with contextlib.closing(segment.images()) as images:
        _, image = next(images)
    column, _, depth = segment.projection(image.size)[:, 0].tolist()
    if not 0 < column < depth * image.width:
        logger.warning(
            "%s is never mirrored: its camera's settings put straight ahead out of view.", segment.id
        )
        return None
    return (column / depth + 0.5) / image.width


def _nameless_file(folder: Path) -> IO[bytes]:
    """In the cache's folder if possible, since the system's temporary folder is often memory."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    return tempfile.TemporaryFile()


def _signature(path: Path) -> tuple[str, int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=2**16)
def _content_key(path: str, *_: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
