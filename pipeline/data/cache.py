"""A disk cache for the outputs of frozen networks, shared by processes, runs and trials."""

import contextlib
import hashlib
import json
import logging
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import platformdirs
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from pipeline import atomic
from pipeline.core.errors import InputError
from pipeline.core.raw import raw_bytes
from pipeline.data.cache_space import CacheSpace, entry_path
from pipeline.data.files import read_bytes

logger = logging.getLogger(__name__)

_CHECKSUM = "crc32"


def cache_folder(configured: str = "") -> Path:
    """`data.cache_dir`, else $PURESTEP_CACHE, else purestep/ in the user's cache folder."""
    chosen = configured or os.environ.get("PURESTEP_CACHE")
    folder = Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("purestep")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"config.data.cache_dir: {folder} is not a folder.")
    return folder


def file_key(path: Path, max_bytes: int = 2**32) -> str:
    """A digest of the file's content."""
    return hashlib.sha256(read_bytes(path, max_bytes)).hexdigest()[:32]


def stage_key(module: nn.Module, **settings: Any) -> str:
    """A digest of all that decides a frozen stage's bits but its input: weights, device type, settings."""
    weights = module.state_dict()
    devices = sorted({tensor.device.type for tensor in weights.values()})
    digest = hashlib.sha256(json.dumps([settings, devices, torch.__version__], sort_keys=True).encode())
    for name, tensor in weights.items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()[:32]


class FeatureCache:
    """Named tensors by key: one memory-mapped safetensors file an entry, under `folder`/features/`stage`.

    An entry appears by an atomic rename and carries a checksum, so writers may race or be killed, and a
    damaged entry is computed again. All stages share the budget, and `CacheSpace` says what is evicted.

    The first `memory_bytes` of entries that are fetched also stay in memory, and must not be changed by the
    caller. None makes way for a later one, since training reads its entries in a cycle.
    """

    def __init__(self, folder: Path, stage: str, budget_gb: float, memory_bytes: int = 0) -> None:
        if not budget_gb >= 0:
            raise InputError(f"config.data.cache_gb={budget_gb} should be 0 (no cache) or more.")
        self._root = folder / "features"
        self._stage = self._root / stage
        self._budget = budget_gb * 1e9
        self._storing = budget_gb > 0
        self._space = CacheSpace(self._stage, self._budget)
        self._memory: dict[str, tuple[Path, dict[str, Tensor]]] = {}
        self._free_memory = min(memory_bytes, self._budget)

    def __contains__(self, key: str) -> bool:
        return key in self._memory or (self._budget > 0 and os.access(self._path(key), os.R_OK))

    def fetch(self, key: str, compute_fn: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The entry's tensors on the CPU, computed and stored if need be. Both ways give the same bits."""
        if key in self._memory:
            path, kept = self._memory[key]
            _mark_used(path)
            return dict(kept)
        tensors = self._load(key) if key in self else None
        if tensors is None:
            tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in compute_fn().items()}
            self._store(key, tensors)
        size = sum(tensor.nbytes for tensor in tensors.values())
        if 0 < size <= self._free_memory:
            self._free_memory -= size
            # The copies hold no file open, and do not follow one that is overwritten.
            self._memory[key] = self._path(key), {name: tensor.clone() for name, tensor in tensors.items()}
        return tensors

    def _path(self, key: str) -> Path:
        return entry_path(self._stage, key)

    def _load(self, key: str) -> dict[str, Tensor] | None:
        path = self._path(key)
        with (
            contextlib.suppress(OSError, RuntimeError, ValueError, safetensors.SafetensorError),
            safetensors.safe_open(path, "pt") as file,
        ):
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if (file.metadata() or {}).get(_CHECKSUM) == _checksum(tensors):
                _mark_used(path)
                return tensors
        if key in self:  # Otherwise another process has just evicted it.
            logger.warning("The cache entry %s is damaged; computing it again.", path)
            with contextlib.suppress(OSError):
                path.unlink()
        return None

    def _store(self, key: str, tensors: dict[str, Tensor]) -> None:
        if not self._storing:
            return
        content = safetensors.torch.save(tensors, {_CHECKSUM: _checksum(tensors)})
        if not self._space.reserve(len(content)):
            self._stop_storing(f"has reached config.data.cache_gb={self._budget / 1e9:g} with entries in use")
            return
        try:
            with atomic.replacing(self._path(key), durable=False) as partial:
                partial.write_bytes(content)
        except OSError as error:
            self._stop_storing(f"cannot be written ({error.strerror})")

    def _stop_storing(self, reason: str) -> None:
        self._storing = False
        logger.warning(
            "The feature cache %s %s, so what it lacks is computed again at each visit. "
            "It is safe to delete, and config.data.cache_dir moves it.",
            self._root,
            reason,
        )


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only, or another process may have evicted it.
        os.utime(path)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(raw_bytes(tensor), crc)
    return str(crc)
