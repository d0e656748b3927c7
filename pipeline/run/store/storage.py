"""One state to and from one checkpoint. Each process writes and reads only its own part."""

import dataclasses
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline import atomic
from pipeline.core import patterns, sharding, state_tree
from pipeline.core.batch_plan import BatchPlan
from pipeline.core.batches import even_bounds, leading_size, map_tensors, take_rows
from pipeline.core.errors import InputError
from pipeline.core.precision import wide
from pipeline.core.sharding import FROZEN, Part
from pipeline.core.state import CHANGING_FIELDS, TrainState
from pipeline.run.config.paths import local_path
from pipeline.run.processes import exchange
from pipeline.run.store import checksums, frozen, orbax_io
from pipeline.run.store.peers import Peers
from pipeline.run.store.rundir import RunDir

WEIGHT_FIELDS = ("step", "rng", "params", "buffers", "ema")
"""What scoring and predicting need of a state, besides its frozen weights."""
_ITEMS = ("state", "meta", "_CHECKPOINT_METADATA", "commit_success.txt")


def save(directory: str | os.PathLike[str], state: TrainState) -> None:
    """Writes the Orbax items `state` and `meta` under `directory`, replacing an earlier checkpoint there.

    Frozen weights are included, except those that `task.pretrained` names. All processes must call it.

    Args:
        directory: Made if it is missing.
        state: If it is sharded, each process writes its own part, so all must see the same directory.
    """
    path, peers = local_path(directory, "directory"), _peers(state)
    meta = {"step": int(state.step), "frozen": frozen.describe(state)}
    stored = {
        FROZEN + name: part
        for name, part in frozen.parts_of(state).items()
        if not patterns.matches(name, state.task.pretrained)
    }
    fresh = peers.first(lambda: _make_room(path))
    orbax_io.write(fresh, _changing_parts(state) | stored, meta, peers)
    peers.first(lambda: _swap_in(fresh, path))


def restore(directory: str | os.PathLike[str], like: TrainState) -> TrainState:
    """The state saved in `directory`, with the task, optimizer and devices of `like`.

    Names, shapes, dtypes and checksums must all agree. All processes must call it.

    Args:
        directory: What `save` wrote, or a run's checkpoints/STEP.
        like: A state of the same model and optimizer, such as a fresh one from `init_state`.
    """
    path = local_path(directory, "directory")
    if not (path / "meta").exists() and not (path / "state").exists():
        hint = " Name one of the steps under its checkpoints/." if RunDir(path).steps() else ""
        raise InputError(f"{path} is not a checkpoint: it has no state/ and no meta/.{hint}")
    return read_state(path, like)


def copy_own_parts(state: TrainState) -> dict[str, Part]:
    """A copy in host memory of what this process must write of the changing arrays. All must call it."""

    def on_host(part: Part) -> Part:
        values = part.values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return dataclasses.replace(part, values=values)

    is_main, parts = state.settings.parallel.is_main, _changing_parts(state)
    return {name: on_host(part) for name, part in parts.items() if is_main or part.rows is not None}


def read_state(
    directory: Path, like: TrainState, fields: Collection[str] = CHANGING_FIELDS, *, in_place: bool = False
) -> TrainState:
    """`like` with these fields and the frozen weights of a checkpoint. All processes must call it.

    The arrays of the other fields are checked, and not kept. With `in_place`, the tensors of `like` are
    overwritten, which needs no memory, but leaves `like` unusable after an error.
    """
    peers, source = _peers(like), f"The checkpoint {directory}"
    meta = peers.first(lambda: orbax_io.read_meta(directory))
    parts = sharding.parts(like)
    # A weight that was stored as frozen is a buffer if `Task.mutable` now names it.
    mutable = patterns.as_patterns(like.task.mutable)
    thawed = [name for name in meta["frozen"] if name in like.buffers and patterns.matches(name, mutable)]
    homes = {name: FROZEN + name for name in like.frozen} | {name: f"buffers.{name}" for name in thawed}
    averages = {name: f"ema.{name}" for name in thawed if like.ema}
    derived = {*homes.values(), *averages.values()}
    names = [name for name in parts if _field(name) in fields and name not in derived]

    carry = _read_carry(directory, meta, like) if "carry" in fields else {}
    # Earlier releases kept the averages of 16-bit weights in 16 bits.
    found = {n: wide(t) if _field(n) == "ema" else t for n, t in orbax_io.layout(meta).items()}
    found = {name: tensor for name, tensor in found.items() if _field(name) in fields} | carry
    state_tree.require_same_layout(found, {name: checksums.layout(parts[name]) for name in names}, source)
    differing = frozen.differing(directory, meta, {name: parts[home] for name, home in homes.items()}, peers)

    if not in_place:
        written = [*names, *(homes[name] for name in differing), *averages.values()]
        like = sharding.with_parts(like, {name: parts[name].values for name in written}, source)
        parts = sharding.parts(like)
    targets = {name: parts[name] for name in names if name not in carry}
    orbax_io.read_into(directory, meta, targets, peers, check_others=True)
    if differing:
        frozen.read_into(directory, meta, {name: parts[homes[name]] for name in differing}, peers)
    for name, value in (carry | {averages[name]: parts[homes[name]].values for name in averages}).items():
        parts[name].values.detach().copy_(value)
    return like


def _changing_parts(state: TrainState) -> dict[str, Part]:
    if state.settings.parallel.size > 1 and state.task.recurrence:
        state = state.replace(carry=_gather_carry(state))
    return {name: part for name, part in sharding.parts(state).items() if not name.startswith(FROZEN)}


def _gather_carry(state: TrainState) -> Any:
    bounds = even_bounds(leading_size(state.carry), state.settings.accum_steps)
    carry = map_tensors(torch.Tensor.cpu, state.carry)
    by_rank = exchange.gather(
        state.settings.parallel, [take_rows(carry, start, stop) for start, stop in bounds]
    )
    in_batch_order = [parts[index] for index in range(len(bounds)) for parts in by_rank]
    return pytree.tree_map(lambda *leaves: torch.cat(leaves), *in_batch_order)


def _read_carry(directory: Path, meta: Mapping[str, Any], like: TrainState) -> dict[str, Tensor]:
    """This process's rows of the stored carry, which has a row for each example of the whole batch."""
    carry = {
        n: torch.empty_like(t, device="cpu") for n, t in orbax_io.layout(meta).items() if _field(n) == "carry"
    }
    if carry:
        orbax_io.read_into(directory, meta, {n: checksums.whole(t) for n, t in carry.items()}, _peers(like))
    group, accum_steps = like.settings.parallel, like.settings.accum_steps
    if group.size == 1:
        return carry
    return {name: BatchPlan(len(rows), accum_steps, group).own_rows(rows) for name, rows in carry.items()}


def _peers(state: TrainState) -> Peers:
    return Peers.of(state.settings.parallel)


def _field(name: str) -> str:
    return name.partition(".")[0]


def _make_room(directory: Path) -> Path:
    """A free name in the directory, unless saving there would overwrite another program's files."""
    taken = [directory / item for item in _ITEMS if (directory / item).exists()]
    if directory.is_file() or (taken and not (directory / "meta" / "metadata").is_file()):
        raise InputError(
            f"{(taken or [directory])[0]} exists and is no checkpoint of ours. Choose another directory."
        )
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f"partial-{uuid.uuid4().hex[:8]}"


def _swap_in(fresh: Path, directory: Path) -> None:
    previous = directory / f"previous-{uuid.uuid4().hex[:8]}"
    previous.mkdir()
    for item in _ITEMS:
        if (directory / item).exists():
            (directory / item).rename(previous / item)
    for path in fresh.iterdir():
        path.rename(directory / path.name)
    atomic.sync(directory)
    for leftover in (fresh, previous):
        shutil.rmtree(leftover)
