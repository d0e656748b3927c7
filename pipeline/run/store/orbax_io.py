"""Named tensors and JSON to and from one Orbax directory, with the checks that Orbax leaves out."""

import contextlib
import json
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline import atomic
from pipeline.core import state_tree
from pipeline.core.errors import InputError, RunError, listed
from pipeline.core.raw import raw_bytes
from pipeline.core.sharding import Part
from pipeline.run.store import arrays, checksums, damage, orbax_files
from pipeline.run.store.checksums import Span
from pipeline.run.store.damage import DamagedCheckpointError as DamagedCheckpointError
from pipeline.run.store.peers import ALONE, Peers

FORMAT_VERSION = 1


def write(
    directory: Path, tensors: Mapping[str, Tensor | Part], meta: Mapping[str, Any], peers: Peers = ALONE
) -> None:
    """Writes `state` and `meta` into a new directory and syncs them. After a failure, nothing is left.

    Each of the `peers` writes its own rows. Rank 0 adds the arrays that are not split, and its `meta`.
    """
    parts = {name: t if isinstance(t, Part) else checksums.whole(t) for name, t in tensors.items()}
    state_tree.nest(parts)  # It refuses names that make no tree.

    def write_own() -> dict[str, Span]:
        with _explaining_write_errors(directory):
            return arrays.write(directory / "state", parts, peers.rank, peers.size)

    def finish() -> None:
        described = checksums.describe_written(parts, by_rank)
        full = json.loads(json.dumps({**meta, "format_version": FORMAT_VERSION, "checksums": described}))
        with _explaining_write_errors(directory):
            writers = [rank for rank, spans in enumerate(by_rank) if any(n for _, n in spans.values())]
            if others := [rank for rank in writers if rank]:
                arrays.merge(directory / "state", others)
            (directory / "state").mkdir(parents=True, exist_ok=True)
            orbax_files.write(directory, _stored(full), {**full, "meta_crc32": json_crc(full)})
            atomic.sync_tree(directory)

    try:
        by_rank = peers.each(write_own)
        peers.first(finish)
    except RunError:
        shutil.rmtree(directory, ignore_errors=True)
        raise


@contextlib.contextmanager
def _explaining_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        full = "No space left" in str(error) or "RESOURCE_EXHAUSTED" in str(error)
        cause = "the disk is full" if full else str(error).splitlines()[0][:200]
        raise RunError(
            f"Could not write a checkpoint in {directory.parent}: {cause}. Earlier checkpoints are whole."
        ) from error


def read_meta(directory: Path) -> dict[str, Any]:
    with damage.explaining_read_errors(directory):
        try:
            meta = json.loads((directory / "meta" / "metadata").read_bytes())
            intact = meta.pop("meta_crc32") == json_crc(meta)
        except (
            FileNotFoundError,
            NotADirectoryError,
            ValueError,
            KeyError,
            AttributeError,
            TypeError,
        ) as error:
            raise DamagedCheckpointError(
                f"The checkpoint {directory} has no readable meta/metadata."
            ) from error
    if not intact:
        raise DamagedCheckpointError(f"The checkpoint {directory} is damaged: its meta fails its checksum.")
    if meta["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{directory} has checkpoint format {meta['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade purestep."
        )
    return meta


def layout(meta: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each array's shape and dtype, as a tensor on the meta device."""
    return {
        name: torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="meta")
        for name, entry in meta["checksums"].items()
    }


def read(directory: Path, names: Collection[str] | None = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The whole tensors, or those of these names, each checked against its checksum; and the meta."""
    meta = read_meta(directory)
    tensors = {
        name: torch.empty_like(like, device="cpu")
        for name, like in layout(meta).items()
        if names is None or name in names
    }
    read_into(directory, meta, {name: checksums.whole(tensor) for name, tensor in tensors.items()})
    return tensors, meta


def read_into(
    directory: Path,
    meta: Mapping[str, Any],
    targets: Mapping[str, Part],
    peers: Peers = ALONE,
    *,
    check_others: bool = False,
) -> None:
    """Overwrites the values of `targets`, which have the stored shapes, and checks what was read.

    Args:
        check_others: Also checks the arrays that have no target. They are dealt out among the `peers`, and
            none is kept.
    """
    stored = _stored(meta)
    wanted = [name for name in stored if name in targets]
    others = [name for name in stored if name not in targets] if check_others else []

    def read_own() -> dict[str, Span]:
        with damage.explaining_read_errors(directory):
            if not orbax_files.lists_exactly(directory, stored):
                raise damage.files_damaged(directory)
            reader = arrays.Reader(directory / "state")
            own = [*wanted, *others[peers.rank :: peers.size]]
            return {name: _read_array(reader, name, targets.get(name)) for name in own}

    by_rank = peers.each(read_own)

    def is_right(name: str) -> bool:
        expected = meta["checksums"][name]["crc32"]
        if name in targets and targets[name].rows is not None:
            return checksums.joined(by_rank, name) == expected
        return all(spans[name][0] == expected for spans in by_rank if name in spans)

    if wrong := [name for name in (*wanted, *others) if not is_right(name)]:
        raise DamagedCheckpointError(
            f"The checkpoint {directory} is damaged: wrong checksum of {listed(wrong)}."
        )


def _read_array(reader: arrays.Reader, name: str, target: Part | None) -> Span:
    crc = length = row = 0
    for block in reader.blocks(name, target.rows if target else None):
        crc, length = zlib.crc32(raw_bytes(block), crc), length + block.nbytes
        if target and block.ndim:
            target.values.detach()[row : row + len(block)] = block
            row += len(block)
        elif target:
            target.values.detach().copy_(block)
    return crc, length


def _stored(meta: Mapping[str, Any]) -> list[str]:
    """Orbax refuses arrays without elements; `checksums` holds all there is to know of them."""
    return [name for name, entry in meta["checksums"].items() if 0 not in entry["shape"]]


def json_crc(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
