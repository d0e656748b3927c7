"""The state of a torch optimizer as tensors of a fixed layout.

`opt_state["slots"][key][name]` is `optimizer.state[param][key]`. `opt_state["shared"]` holds what belongs to
no parameter: other entries of `state`, and numbers in `param_groups` or in attributes. A Python number is
kept as a 64-bit tensor. `opt_state["present"]` marks the entries that the optimizer has created so far.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pipeline.core.errors import InputError

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_SET_BY_US = ("params", "param_names", "lr", "weight_decay")


class Place(NamedTuple):
    """Where an optimizer keeps a value."""

    home: str
    """"param", "state", "group" or "attribute"."""
    owner: str | int
    """The parameter's name, or the group's number."""
    key: Any


def entries(optimizer: torch.optim.Optimizer, params: Mapping[str, Tensor]) -> dict[Place, Any]:
    """Everything of the optimizer's that an update may change."""
    names, found = {id(param): name for name, param in params.items()}, dict[Place, Any]()
    for owner, state in optimizer.state.items():
        if id(owner) in names:
            found |= {Place("param", names[id(owner)], key): value for key, value in state.items()}
        else:
            found[Place("state", "", owner)] = state
    if type(optimizer).__module__.startswith("torch.optim"):
        return found
    for number, group in enumerate(optimizer.param_groups):
        found |= {Place("group", number, key): value for key, value in group.items() if key not in _SET_BY_US}
    for key, value in vars(optimizer).items():
        if isinstance(value, Tensor | int | float) and not (key.startswith("_") and isinstance(value, bool)):
            found[Place("attribute", "", key)] = value
    return found


@dataclass(frozen=True)
class _Entry:
    place: Place
    structure: pytree.TreeSpec
    leaves: tuple[Any, ...]
    """`Tensor`, `bool`, `int` or `float` for a leaf that is stored. Any other leaf is a constant."""

    def keys(self) -> list[tuple[str, str, str]]:
        """The path of each stored leaf in `opt_state`."""
        home, owner, key = self.place
        name = str(key).replace(".", "_")
        names = [
            name if self.structure.is_leaf() else f"{name}_{n}"
            for n, leaf in enumerate(self.leaves)
            if _is_stored(leaf)
        ]
        return [
            ("slots", n, str(owner)) if home == "param" else ("shared", f"{home}{owner}", n) for n in names
        ]


@dataclass(frozen=True)
class Layout:
    entries: tuple[_Entry, ...]
    shaped_slots: frozenset[str]
    """The slots whose tensors are shaped as their parameters."""

    @classmethod
    def of(
        cls,
        fresh: Mapping[Place, Any],
        used: Mapping[Place, Any],
        params: Mapping[str, Tensor],
        arguments: Collection[str],
    ) -> tuple["Layout", dict[str, Any]]:
        """The layout and the first state, from an optimizer's `entries` before and after a few updates."""
        kept, state = [], dict[str, Any](slots={}, shared={})
        for place in sorted(used, key=repr):
            value = used[place]
            # A number that the constructor does not take is state, even if it changes only later.
            own_number = (
                place.key not in arguments
                and isinstance(value, Tensor | int | float)
                and type(value) is not bool
            )
            if place.home in ("param", "state") or own_number or _changed(place, value, fresh):
                leaves, structure = pytree.tree_flatten(value)
                kept.append(_Entry(place, structure, tuple(map(_kind, leaves))))
                stored = (leaf for leaf in leaves if _is_stored(_kind(leaf)))
                for (part, outer, inner), leaf in zip(kept[-1].keys(), stored, strict=True):
                    state[part].setdefault(outer, {})[inner] = _zeros(leaf)
        state["present"] = torch.zeros(len(kept), dtype=torch.bool, device="cpu")
        slots = state["slots"].items()
        shaped = frozenset(
            key for key, slot in slots if all(t.shape == params[n].shape for n, t in slot.items())
        )
        return cls(tuple(kept), shaped), state

    def tensors(self, opt_state: Mapping[str, Any]) -> list[Tensor]:
        """The state in the order that `load` and `store_` take it."""
        paths = (path for entry in self.entries for path in entry.keys())  # noqa: SIM118
        return [opt_state["present"], *(opt_state[part][outer][inner] for part, outer, inner in paths)]

    def load(
        self, tensors: Sequence[Tensor], optimizer: torch.optim.Optimizer, params: Mapping[str, Tensor]
    ) -> None:
        """Gives a new optimizer the stored state. Its tensors share their memory with `tensors`."""
        remaining = iter(tensors[1:])
        homes: dict[str, Any] = {"state": optimizer.state, "attribute": vars(optimizer)}
        for entry, present in zip(self.entries, tensors[0].tolist(), strict=True):
            leaves = [
                (next(remaining).detach() if leaf is Tensor else next(remaining).item())
                if _is_stored(leaf)
                else leaf
                for leaf in entry.leaves
            ]
            home, owner, key = entry.place
            if present and home == "param":
                optimizer.state[params[str(owner)]][key] = entry.structure.unflatten(leaves)
            elif present:
                holder = optimizer.param_groups[int(owner)] if home == "group" else homes[home]
                holder[key] = entry.structure.unflatten(leaves)

    def store_(
        self, tensors: Sequence[Tensor], fresh: Mapping[Place, Any], used: Mapping[Place, Any], rule: str
    ) -> None:
        """Overwrites `tensors` with an optimizer's `entries` after an update."""
        known = {entry.place for entry in self.entries}
        for place in used.keys() - known:
            if _changed(place, used[place], fresh):
                raise _unsteady(rule, place)
        remaining, copies, present = iter(tensors[1:]), [], []
        for entry in self.entries:
            targets = [next(remaining) if _is_stored(leaf) else None for leaf in entry.leaves]
            leaves, structure = pytree.tree_flatten(used.get(entry.place))
            present.append(
                used.get(entry.place) is not None or (entry.place in used and entry.leaves == (None,))
            )
            if not present[-1]:
                continue
            if structure != entry.structure:
                raise _unsteady(rule, entry.place)
            for target, kind, leaf in zip(targets, entry.leaves, leaves, strict=True):
                if not _fits(leaf, kind, target):
                    raise _unsteady(rule, entry.place)
                if target is not None and not isinstance(leaf, Tensor):
                    target.fill_(leaf)
                elif target is not None and leaf.data_ptr() != target.data_ptr():
                    copies.append((target, leaf.clone()))  # It may be another entry's old tensor.
        for target, value in copies:
            target.copy_(value)
        tensors[0].copy_(torch.tensor(present, dtype=torch.bool))


def _kind(leaf: Any) -> Any:
    return next((kind for kind in (Tensor, bool, int, float) if isinstance(leaf, kind)), leaf)


def _is_stored(kind: Any) -> bool:
    return isinstance(kind, type) and kind in (Tensor, bool, int, float)


def _zeros(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return torch.zeros_like(leaf)
    return torch.zeros((), dtype=_DTYPES[_kind(leaf)], device="cpu")


def _fits(leaf: Any, kind: Any, target: Tensor | None) -> bool:
    if target is None:
        return _kind(leaf) is kind or bool(_kind(leaf) == kind)
    if isinstance(leaf, Tensor):
        return kind is Tensor and leaf.shape == target.shape
    return _kind(leaf) is kind or (
        _is_stored(_kind(leaf)) and (target.is_floating_point() or leaf == int(leaf))
    )


def _changed(place: Place, value: Any, fresh: Mapping[Place, Any]) -> bool:
    if place not in fresh:
        return True
    old = fresh[place]
    return old is not value and (isinstance(value, Tensor) or isinstance(old, Tensor) or bool(old != value))


def _unsteady(rule: str, place: Place) -> InputError:
    return InputError(
        f"{rule} has changed the form of its state {place.key!r}. Here a rule's state must have taken its "
        "final form after three updates, so that every checkpoint has the same layout."
    )
