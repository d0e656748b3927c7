"""Remembers what a task read of a large data set, for as long as none of its files changes."""

import contextlib
import copy
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from ml_collections import ConfigDict

from pipeline import atomic
from pipeline.core import collector
from pipeline.core.task import Request
from pipeline.data import digests, evidence, stored_values
from pipeline.data.cache import cache_folder
from pipeline.data.evidence import Evidence, Listing

log = logging.getLogger(__name__)

T = TypeVar("T")

LEAST_SECONDS = 1.0  # A reading that is faster than this is not worth a file.
_UNUSED_SECONDS = 30 * 24 * 3600
_LOOP_KEYS = ("batch_size", "eval_batch_size", "num_workers", "cache_dir", "cache_gb")
_CHECKSUM = "crc32"


@dataclass(frozen=True)
class Reading:
    """One state of a data set, under which values that are computed from it can be remembered too."""

    folder: Path | None = None
    """None if nothing is remembered."""
    id: str = ""

    def derive(self, compute_fn: Callable[[], T], *inputs: Any, types: Sequence[type] = ()) -> T:
        """`compute_fn()`. `inputs` are a name for it, and all that it depends on besides the data."""
        if self.folder is None:
            return compute_fn()
        path = self.folder / f"{_key(self.id, inputs)}.safetensors"
        if stored := _load(path, types):
            return stored[0]
        with collector.relaxed():
            value = compute_fn()
        _store(path, (value,), types)
        return value

    def data_files(self, list_fn: Callable[[], list[Path]]) -> Sequence[Path]:
        """For `Task.data_files`. They must be files that the reading opened."""
        return digests.KnownFiles(
            list_fn, lambda: self.derive(lambda: digests.files_digest(list_fn()), "files digest")
        )


def read_or_recall(
    read_fn: Callable[[Path, Any, Request], T],
    root: Path,
    config: Any,
    request: Request,
    *,
    types: Sequence[type],
    keys: Iterable[str] = (),
    libraries: Iterable[str] = (),
) -> T:
    """`read_fn(root, config, request)`, or what it gave in an earlier run that saw the same files.

    The result is a dataclass. If it is remembered, its field `reading` is set.

    Args:
        read_fn: It reaches files only through functions that leave `evidence`, and logs nothing. Its config
            has the keys of `data` that the loop does not own, and `keys`. So it cannot depend on another.
        types: The dataclasses and named tuples in its result. A list of dataclasses may come back as another
            kind of sequence, which makes a new object at each visit.
        libraries: Those whose version may change the result.
    """
    settings = ConfigDict({"data": {key: config.data[key] for key in config.data if key not in _LOOP_KEYS}})
    for key in keys:
        section, name = key.split(".")
        if section not in settings:
            settings[section] = ConfigDict()
        settings[section][name] = config[key]
    request = replace(request, plan=None, device=None)
    read = functools.partial(read_fn, root, copy.deepcopy(settings), request)
    if request.mode == "check" or not config.data.cache_gb > 0:
        with collector.relaxed():
            return read()

    folder, types = cache_folder(config.data.cache_dir) / "readings", (*types, Evidence, Listing, Reading)
    versions = [importlib.metadata.version(name) for name in ("numpy", "pillow", *libraries)]
    # The evidence holds relative paths as they are, so it also tells whether another working folder matters.
    places = root, root.absolute(), root.resolve(), os.environ.get("HOME")
    key = _key(types, _source_digest(), versions, places, settings.to_dict(), vars(request))
    path = folder / f"{key}.safetensors"
    with collector.relaxed():
        if (stored := _load(path, types)) and stored[0].holds():
            log.info("The data's files have not changed since they were last read, and are not read again.")
            return replace(stored[2], reading=Reading(folder, stored[1]))
        start = time.perf_counter()
        with evidence.collecting() as seeing:
            evidence.note_kind(root)
            value: Any = read()
        if time.perf_counter() - start < LEAST_SECONDS or (seen := seeing.evidence()) is None:
            return value
        reading_id = _key(key, seen.files, seen.stamps, seen.kinds, list(seen.listings.items()))
        _remove_unused(folder)
        is_stored = _store(path, (seen, reading_id, value), types)
        return replace(value, reading=Reading(folder, reading_id)) if is_stored else value


def tokenizer_identity(tokenizer: Any) -> Any:
    """For `Reading.derive`: all that decides a Hugging Face tokenizer's tokens."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # A tokenizer written in Python cannot describe itself, so it is never taken for the same one.
    rules = backend.to_str() if backend else time.time_ns()
    versions = [importlib.metadata.version(name) for name in ("tokenizers", "transformers")]
    return type(tokenizer).__name__, rules, tokenizer.special_tokens_map, tokenizer.truncation_side, versions


def _key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:32]


@functools.cache
def _source_digest() -> str:
    """Another version of the readers may read the same files differently."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for part in ("core", "data", "tasks") for path in (package / part).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    return " ".join(
        f"{name}:{array.dtype}:{zlib.crc32(array.data)}" for name, array in sorted(arrays.items())
    )


def _load(path: Path, types: Sequence[type]) -> Any:
    """None if the file is missing or damaged."""
    with (
        contextlib.suppress(OSError, ValueError, TypeError, LookupError, safetensors.SafetensorError),
        safetensors.safe_open(path, "np") as file,
    ):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if (file.metadata() or {}).get(_CHECKSUM) == _checksum(arrays):
            with contextlib.suppress(OSError):  # The cache may be read-only.
                os.utime(path)
            return stored_values.unpack(arrays, types)
    return None


def _store(path: Path, value: Any, types: Sequence[type]) -> bool:
    arrays = stored_values.pack(value, types)
    try:
        with atomic.replacing(path, durable=False) as partial:
            partial.write_bytes(safetensors.numpy.save(arrays, {_CHECKSUM: _checksum(arrays)}))
    except OSError as error:
        log.warning(
            "%s cannot be written (%s), so each run reads the data anew. config.data.cache_dir moves it.",
            *(path.parent, error.strerror),
        )
        return False
    return True


def _remove_unused(folder: Path) -> None:
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):  # It may be another user's, or gone by now.
            if path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                path.unlink()
