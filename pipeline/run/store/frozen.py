"""A checkpoint's frozen weights: which of them must be stored, and where to read them again."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.core import patterns, sharding, state_tree
from pipeline.core.errors import InputError, listed
from pipeline.core.sharding import FROZEN, Part
from pipeline.core.state import TrainState
from pipeline.core.task import Task
from pipeline.interop import hub_weights
from pipeline.run.store import checksums, orbax_io
from pipeline.run.store.damage import DamagedCheckpointError
from pipeline.run.store.peers import Peers
from pipeline.run.store.rundir import RunDir


@dataclass(frozen=True)
class Reloadable:
    """The weights of a freshly built model that can be loaded again by name."""

    described: dict[str, Any]
    unread: set[str]
    """Those on the meta device, which get their values later and so have no checksum yet."""
    origins: dict[str, hub_weights.Origin]

    @classmethod
    def of(cls, task: Task, *, search_hub: bool, overwritten: bool) -> "Reloadable":
        """`overwritten` says that `init_from` may replace weights."""
        weights = dict([*task.model.named_parameters(), *task.model.named_buffers()])
        named = {name for name in weights if patterns.matches(name, task.pretrained)}
        untrained = {
            name
            for name, weight in task.model.named_parameters()
            if not weight.requires_grad or patterns.matches(name, task.freeze)
        }
        origins = hub_weights.find(task.model, untrained - named) if search_hub else {}
        unread = {name for name in named if weights[name].is_meta}
        described = {name: checksums.describe(weights[name]) for name in (named - unread) | origins.keys()}
        return cls(described, set() if overwritten else unread, origins)


@dataclass(frozen=True)
class Inventory:
    """What a run keeps of its frozen weights."""

    meta: dict[str, Any]
    """For every checkpoint: each weight's checksum, and the origins of those that the hub holds."""
    to_store: dict[str, Part]

    @classmethod
    def of(cls, state: TrainState, reloadable: Reloadable, resumed: Mapping[str, Any] | None) -> "Inventory":
        """`resumed` is the meta of the checkpoint that the state came from. Its origins are kept."""
        described = describe(state)
        same = {name for name, entry in described.items() if reloadable.described.get(name) == entry}
        origins = {name: origin for name, origin in reloadable.origins.items() if name in same}
        origins = resumed.get("hub", {}) if resumed else origins
        known = same | reloadable.unread | origins.keys()
        to_store = {name: part for name, part in parts_of(state).items() if name not in known}
        return cls({"frozen": described, **({"hub": origins} if origins else {})}, to_store)


def parts_of(state: TrainState) -> dict[str, Part]:
    parts = sharding.parts(state)
    return {name: parts[FROZEN + name] for name in state.frozen}


def describe(state: TrainState) -> dict[str, Any]:
    """Each frozen weight's shape, dtype and checksum. If they are sharded, all processes must call it."""
    return checksums.describe_parts(parts_of(state), Peers.of(state.settings.parallel))


def differing(directory: Path, meta: Mapping[str, Any], held: Mapping[str, Part], peers: Peers) -> list[str]:
    """The names of the `held` frozen weights that are not those of the checkpoint."""
    recorded = meta["frozen"]
    if other := recorded.keys() ^ held.keys():
        raise InputError(
            f"The checkpoint {directory} and the state freeze different weights: {listed(sorted(other))}."
        )
    return [name for name, entry in checksums.describe_parts(held, peers).items() if entry != recorded[name]]


def folder_of(directory: Path, meta: Mapping[str, Any]) -> Path:
    """Where a checkpoint's frozen weights are stored: in itself, or once for the run that it belongs to."""
    if "frozen_folder" not in meta:
        return directory
    folder = RunDir.holding(directory).frozen
    if not folder.exists():
        raise InputError(f"The frozen weights of {directory} belong in {folder}, which is missing.")
    return folder


def read(directory: Path, meta: Mapping[str, Any]) -> dict[str, Tensor]:
    """The whole frozen weights of a checkpoint, except those that only the task can load."""
    folder = folder_of(directory, meta)
    with _sparing_the_checkpoint(directory, folder):
        stored = orbax_io.read(folder, {FROZEN + name for name in meta["frozen"]})[0]
    fetched = {name: _fetch(directory, meta, name) for name in meta.get("hub", {}) if name in meta["frozen"]}
    return {name.removeprefix(FROZEN): tensor for name, tensor in stored.items()} | fetched


def read_into(directory: Path, meta: Mapping[str, Any], targets: Mapping[str, Part], peers: Peers) -> None:
    """Overwrites these weights with the checkpoint's, from its files or from the hub."""
    recorded, on_hub = meta["frozen"], [name for name in targets if name in meta.get("hub", {})]
    folder = peers.first(lambda: folder_of(directory, meta))
    with _sparing_the_checkpoint(directory, folder):
        stored = peers.first(lambda: orbax_io.read_meta(folder))
        local = [name for name in targets if name not in on_hub]
        if lost := [name for name in local if stored["checksums"].get(FROZEN + name) != recorded[name]]:
            raise InputError(
                f"The checkpoint {directory} was trained on other pretrained weights: "
                f"{listed(lost, limit=4)} differ. Use the pretrained model that the run's config names."
            )
        state_tree.require_same_layout(
            orbax_io.layout({"checksums": {name: recorded[name] for name in targets}}),
            {name: checksums.layout(part) for name, part in targets.items()},
            f"The checkpoint {directory}",
        )
        orbax_io.read_into(folder, stored, {FROZEN + name: targets[name] for name in local}, peers)

    @torch.no_grad()
    def fetch_own_rows() -> None:
        for name in on_hub:
            part, weight = targets[name], _fetch(directory, meta, name)
            part.values.copy_(weight if part.rows is None else weight[part.rows])

    peers.each(fetch_own_rows)


def _fetch(directory: Path, meta: Mapping[str, Any], name: str) -> Tensor:
    origin = meta["hub"][name]
    weight = hub_weights.fetch({name: origin})[name]
    if checksums.describe(weight) != meta["frozen"][name]:
        raise InputError(
            f"The hub's cache has other values of {name} than {directory} was trained on. "
            f"Delete {origin['model']} from that cache, so that it is downloaded again."
        )
    return weight


@contextlib.contextmanager
def _sparing_the_checkpoint(directory: Path, folder: Path) -> Iterator[None]:
    """Every step shares a run's frozen weights, so if they are damaged, an earlier step is no help."""
    try:
        yield
    except DamagedCheckpointError as error:
        if folder == directory:
            raise
        raise InputError(f"{error} It holds the run's frozen weights.") from error
