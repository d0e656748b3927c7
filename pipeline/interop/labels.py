"""Carries the rows of class-indexed weights from one list of labels to another, by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError, listed
from pipeline.core.task import Task


@dataclass(frozen=True)
class Relabelling:
    ours: Sequence[Any]
    theirs: Sequence[Any]

    @property
    def changes_labels(self) -> bool:
        """Whether the lists differ in more than their order."""
        return set(self.ours) != set(self.theirs)

    def positions(self) -> tuple[list[int], list[int]]:
        """Where the labels that both lists have are in ours, and in theirs."""
        place = {label: index for index, label in enumerate(self.theirs)}
        shared = [index for index, label in enumerate(self.ours) if label in place]
        return shared, [place[self.ours[index]] for index in shared]

    def __str__(self) -> str:
        ours, theirs = set(self.ours), set(self.theirs)
        new = [label for label in self.ours if label not in theirs]
        dropped = [label for label in self.theirs if label not in ours]
        parts = [f"{len(ours & theirs)} carried over by name"]
        parts += [f"{len(new)} new ({listed(new, 20)})"] if new else []
        parts += [f"{len(dropped)} dropped ({listed(dropped, 20)})"] if dropped else []
        return ", ".join(parts)


def relabellings(task: Task, their_assets: Mapping[str, Any] | None) -> dict[str, Relabelling]:
    """For each list of labels that the other side also has, but not as the same list."""
    changed = {}
    for key in label_keys(task):
        if key not in task.assets:
            raise InputError(f"Task.label_axes names the labels {key!r}, which Task.assets does not have.")
        ours, theirs = list(task.assets[key]), (their_assets or {}).get(key)
        if isinstance(theirs, list) and ours != theirs:
            for labels in (ours, theirs):
                if twice := [label for label, count in Counter(labels).items() if count > 1]:
                    raise InputError(f"The {key} cannot be matched by name: {listed(twice)} occurs twice.")
            changed[key] = Relabelling(ours, theirs)
    return changed


def label_keys(task: Task) -> list[str]:
    return list(dict.fromkeys(key for axes in task.label_axes.values() for key in axes.values()))


def shape_before(name: str, weight: Tensor, axes: Mapping[int, Relabelling]) -> tuple[int, ...]:
    """The shape that the weight has with the other side's labels."""
    shape = list(weight.shape)
    for axis, change in axes.items():
        if not -weight.ndim <= axis < weight.ndim or shape[axis] != len(change.ours):
            raise InputError(
                f"Task.label_axes gives axis {axis} of {name} {len(change.ours)} labels, but its shape is "
                f"{list(weight.shape)}."
            )
        shape[axis] = len(change.theirs)
    return tuple(shape)


def carried_over(fresh: Tensor, trained: Tensor, axes: Mapping[int, Relabelling]) -> Tensor:
    """`fresh`, with the trained value wherever all of an entry's labels are on both sides."""
    known = torch.ones((), dtype=torch.bool)
    for axis, change in axes.items():
        ours, theirs = (torch.tensor(side, dtype=torch.int64) for side in change.positions())
        source = torch.full((len(change.ours),), -1).index_copy(0, ours, theirs)
        trained = trained.index_select(axis, source.clamp(min=0))
        known = known & (source >= 0).reshape(-1, *[1] * (fresh.ndim - 1 - axis % fresh.ndim))
    return torch.where(known, trained, fresh.detach().cpu())
