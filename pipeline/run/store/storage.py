"""One state to and from one checkpoint, whatever the number of processes."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline import atomic
from pipeline.core import patterns, state_tree
from pipeline.core.batch_plan import BatchPlan
from pipeline.core.batches import even_bounds, leading_size, map_tensors, take_rows
from pipeline.core.errors import InputError, listed
from pipeline.core.sharding import gather_state, shard_state
from pipeline.core.state import TrainState
from pipeline.run.config.paths import local_path
from pipeline.run.processes import exchange
from pipeline.run.store import orbax_io
from pipeline.run.store.rundir import RunDir

FROZEN = "frozen."
_ITEMS = ("state", "meta", "_CHECKPOINT_METADATA", "commit_success.txt")


def save(directory: str | os.PathLike[str], state: TrainState) -> None:
    """Writes the Orbax items `state` and `meta` under `directory`, replacing an earlier checkpoint there.

    Frozen weights are included, except those that `task.pretrained` names. All processes must call it.

    Args:
        directory: Made if it is missing.
        state: It may be sharded.
    """
    tensors = snapshot(state)

    def write() -> None:
        by_name = [name for name in state.frozen if patterns.matches(name, state.task.pretrained)]
        frozen = {FROZEN + name: weight for name, weight in state.frozen.items() if name not in by_name}
        meta = {"step": int(state.step), "frozen": describe_frozen(state)}
        _write_into(local_path(directory, "directory"), {**tensors, **frozen}, meta)

    exchange.on_main(state.settings.parallel, write)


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
    return adopt(path, *orbax_io.read(path), like=like)


def snapshot(state: TrainState) -> dict[str, Tensor]:
    """Rank 0 gets a CPU copy of what training changes, gathered from all processes; the others get {}."""
    group = state.settings.parallel
    whole = gather_state(state)
    if group.size > 1 and state.task.recurrence:
        whole = whole.replace(carry=_gather_carry(state))
    if not group.is_main:
        return {}
    return {
        name: tensor.detach().to("cpu", copy=True) for name, tensor in state_tree.named_tensors(whole).items()
    }


def adopt(
    directory: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any], like: TrainState
) -> TrainState:
    """`like` with the tensors that were read from `directory`."""
    tensors, meta = with_mutable_weights(directory, tensors, meta, like)
    changing = {name: tensor for name, tensor in tensors.items() if not name.startswith(FROZEN)}
    group = like.settings.parallel
    if group.size > 1:
        for name in [name for name in changing if name.startswith("carry.")]:
            changing[name] = BatchPlan(len(changing[name]), like.settings.accum_steps, group).own_rows(
                changing[name]
            )
    state = state_tree.with_tensors(gather_state(like), changing, f"The checkpoint {directory}")
    state = state.replace(frozen=frozen_weights(directory, tensors, meta, like.frozen))
    return shard_state(state) if group.sharded else state


def with_mutable_weights(
    directory: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any], like: TrainState
) -> tuple[Mapping[str, Tensor], Mapping[str, Any]]:
    """Moves the weights that were stored as frozen, and that `Task.mutable` now names, to the buffers."""
    mutable = patterns.as_patterns(like.task.mutable)
    names = [name for name in meta["frozen"] if name in like.buffers and patterns.matches(name, mutable)]
    if not names:
        return tensors, meta
    weights = frozen_weights(
        directory,
        tensors,
        {**meta, "frozen": {n: meta["frozen"][n] for n in names}},
        {n: like.buffers[n] for n in names},
    )
    fields = ("buffers", "ema") if like.ema else ("buffers",)
    moved = {f"{field}.{name}": weight for field in fields for name, weight in weights.items()}
    return {**tensors, **moved}, {
        **meta,
        "frozen": {n: v for n, v in meta["frozen"].items() if n not in names},
    }


def describe_frozen(state: TrainState) -> dict[str, Any]:
    return {name: orbax_io.describe(weight) for name, weight in state.frozen.items()}


def stored_frozen(
    directory: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The frozen weights kept in a checkpoint, or once for the run that it belongs to."""
    if "frozen_folder" in meta:
        folder = RunDir.holding(directory).frozen
        if not folder.exists():
            raise InputError(f"The frozen weights of {directory} belong in {folder}, which is missing.")
        try:
            tensors = orbax_io.read(folder)[0]
        except orbax_io.DamagedCheckpointError as error:  # Every step shares them: an earlier one is no help.
            raise InputError(f"{error} It holds the run's frozen weights.") from error
    return {name.removeprefix(FROZEN): tensor for name, tensor in tensors.items() if name.startswith(FROZEN)}


def _gather_carry(state: TrainState) -> Any:
    bounds = even_bounds(leading_size(state.carry), state.settings.accum_steps)
    carry = map_tensors(torch.Tensor.cpu, state.carry)
    by_rank = exchange.gather(
        state.settings.parallel, [take_rows(carry, start, stop) for start, stop in bounds]
    )
    in_batch_order = [parts[index] for index in range(len(bounds)) for parts in by_rank]
    return pytree.tree_map(lambda *leaves: torch.cat(leaves), *in_batch_order)


def frozen_weights(
    directory: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any], present: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The checkpoint's frozen weights: those `present` if they are the same, or else the stored ones."""
    recorded = meta["frozen"]
    if other := recorded.keys() ^ present.keys():
        raise InputError(
            f"The checkpoint {directory} and the state freeze different weights: {listed(sorted(other))}."
        )
    differing = {name: old for name, old in present.items() if orbax_io.describe(old) != recorded[name]}
    if not differing:
        return present
    stored = stored_frozen(directory, tensors, meta)
    if lost := [name for name in differing if name not in stored]:
        raise InputError(
            f"The checkpoint {directory} was trained on other pretrained weights: "
            f"{listed(lost, limit=4)} differ. Use the pretrained model that the run's config names."
        )
    state_tree.require_same_layout(
        {name: stored[name] for name in differing}, differing, f"The checkpoint {directory}"
    )
    return {**present, **{name: torch.empty_like(old).copy_(stored[name]) for name, old in differing.items()}}


def _write_into(directory: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any]) -> None:
    taken = [directory / item for item in _ITEMS if (directory / item).exists()]
    if directory.is_file() or (taken and not (directory / "meta" / "metadata").is_file()):
        raise InputError(
            f"{(taken or [directory])[0]} exists and is no checkpoint of ours. Choose another directory."
        )
    directory.mkdir(parents=True, exist_ok=True)
    fresh, previous = (directory / f"{kind}-{uuid.uuid4().hex[:8]}" for kind in ("partial", "previous"))
    orbax_io.write(fresh, tensors, meta)
    previous.mkdir()
    for path in taken:
        path.rename(previous / path.name)
    for path in fresh.iterdir():
        path.rename(directory / path.name)
    atomic.sync(directory)
    for leftover in (fresh, previous):
        shutil.rmtree(leftover)
