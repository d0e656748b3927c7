"""The arrays of an Orbax tree, as Orbax stores them: Zarr 2 arrays in one OCDBT database of TensorStore.

Going to TensorStore directly lets each process write and read its own rows, a chunk at a time, and spares a
run the import of Orbax and JAX.
"""

import importlib
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.raw import raw_bytes
from pipeline.core.sharding import Part
from pipeline.run.store.checksums import Span

CHUNK_BYTES = 16 * 2**20
"""The size that a chunk aims at. Little more than this is in memory on its way to or from the disk."""

# These are the settings that Orbax uses.
_DATABASE = {
    "max_inline_value_bytes": 1024,
    "max_decoded_node_bytes": 100_000_000,
    "manifest_kind": "single",
}


def import_tensorstore() -> Any:
    return importlib.import_module("tensorstore")


def write(tree: Path, parts: Mapping[str, Part], rank: int, size: int) -> dict[str, Span]:
    """Writes this process's rows of the split arrays, and on rank 0 the whole ones too. They are synced.

    Returns the span of each array that was written. Once all processes have returned, `merge` is due.
    """
    ts, spans = import_tensorstore(), {}
    database = _open(_folder(tree, rank), config=_DATABASE, assume_config=True)
    batch, batch_bytes = database.with_transaction(ts.Transaction(atomic=True)), 0
    for name, part in parts.items():
        if 0 in part.shape or (rank and part.rows is None):
            continue
        chunk_rows, crc = _chunk_rows(part, size), 0
        if rank == 0:
            batch[f"{name}/.zarray"] = _zarr_metadata(part, chunk_rows)
        first_chunk = part.rows.start // chunk_rows if part.rows else 0
        values = part.values if part.shape else part.values[None]
        for index, start in enumerate(range(0, len(values), chunk_rows), first_chunk):
            rows = values[start : start + chunk_rows]
            data = bytes(raw_bytes(rows))
            crc, batch_bytes = zlib.crc32(data, crc), batch_bytes + len(data)
            key = f"{name}/{index}" + ".0" * (values.ndim - 1)
            batch[key] = data.ljust(len(data) // len(rows) * chunk_rows, b"\0")  # Zarr has only full chunks.
            if batch_bytes >= 2 * CHUNK_BYTES:
                batch.transaction.commit_sync()
                batch, batch_bytes = database.with_transaction(ts.Transaction(atomic=True)), 0
        spans[name] = crc, values.nbytes
    batch.transaction.commit_sync()
    return spans


def merge(tree: Path, ranks: Iterable[int]) -> None:
    """Makes rank 0's database refer to what these other ranks wrote. No array data is copied."""
    ts = import_tensorstore()
    context = ts.Context()  # Only databases of one context can refer to each other's files.
    batch = _open(tree, context).with_transaction(ts.Transaction(atomic=True))
    for rank in ranks:
        folder = _folder(tree, rank)
        (folder / "manifest.ocdbt").stat()  # TensorStore would take a missing database for an empty one.
        _open(folder, context).experimental_copy_range_to(batch).result()
    batch.transaction.commit_sync()


class Reader:
    """Reads a tree that any release wrote. TensorStore's errors are ValueErrors."""

    def __init__(self, tree: Path) -> None:
        # The cache is for the index, which every array needs. Chunks are read once.
        self._context = import_tensorstore().Context({"cache_pool#index": {"total_bytes_limit": 2**26}})
        self._database = _spec(tree) | {"cache_pool": "cache_pool#index"}
        self._kept_open = _open(tree, self._context, **self._database)  # Or each array would open it anew.

    def blocks(self, name: str, rows: slice | None) -> Iterator[Tensor]:
        """A range of rows, or the whole array, in order and one stored chunk at a time."""
        spec = {"driver": "zarr", "kvstore": self._database, "path": name}
        array = import_tensorstore().open(spec, context=self._context, read=True).result()
        if not array.ndim:
            yield _from_numpy(array.read().result())
            return
        start, stop, _ = (rows or slice(None)).indices(array.shape[0])
        chunk_rows = array.chunk_layout.read_chunk.shape[0]
        while start < stop:
            end = min(stop, (start // chunk_rows + 1) * chunk_rows)
            yield _from_numpy(array[start:end].read().result())
            start = end


def _folder(tree: Path, rank: int) -> Path:
    return tree / f"ocdbt.process_{rank}" if rank else tree


def _spec(folder: Path) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve()}/"}}


def _open(folder: Path, context: Any = None, **options: Any) -> Any:
    return import_tensorstore().KvStore.open(_spec(folder) | options, context=context).result()


def _chunk_rows(part: Part, size: int) -> int:
    """The rows in each chunk. They divide a process's share, so that no chunk has two writers."""
    if not part.shape:
        return 1
    length = part.shape[0]
    wanted = max(1, CHUNK_BYTES // (math.prod(part.shape[1:]) * part.values.itemsize))
    if part.rows is None:
        return math.ceil(length / math.ceil(length / wanted))
    share = math.ceil(length / size)
    small = [count for count in range(1, math.isqrt(share) + 1) if share % count == 0]
    divisors = small + [share // count for count in small]
    return min(divisors, key=lambda count: max(count / wanted, wanted / count))


def _zarr_metadata(part: Part, chunk_rows: int) -> str:
    dtype = str(part.values.dtype).removeprefix("torch.")
    return json.dumps(
        {
            "zarr_format": 2,
            "shape": part.shape,
            "chunks": [chunk_rows, *part.shape[1:]] if part.shape else [],
            "dtype": dtype if _is_extension(dtype) else np.dtype(dtype).str,
            "compressor": None,  # Trained weights shrink by less than a tenth, for most of a save's time.
            "filters": None,
            "fill_value": None,
            "order": "C",
            "dimension_separator": ".",
        }
    )


def _is_extension(dtype: str) -> bool:
    """Whether NumPy lacks this dtype. TensorStore knows it by torch's name."""
    return dtype.startswith(("bfloat", "float8"))


def _from_numpy(array: np.ndarray) -> Tensor:
    if _is_extension(array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
