"""Puts weights from elsewhere into a task's model: all of them, or none and an account of why."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.core import filling, patterns
from pipeline.core.errors import InputError, listed
from pipeline.core.task import Task
from pipeline.interop import labels, layout, matching, states
from pipeline.interop.layout import Rule
from pipeline.interop.weight_files import Weights

_OTHER_BASE = "the run used other pretrained weights, and did not store them"


@dataclass(frozen=True)
class LoadReport:
    """What became of each weight. Printed, it lists every name that was not simply loaded."""

    source: str
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The model's names that the source lacks."""
    unused: list[str] = field(default_factory=list)
    """The source's names that the model lacks."""
    mismatched: dict[str, str] = field(default_factory=dict)
    """Name -> how the source's weight differs."""
    excluded: list[str] = field(default_factory=list)
    """Weights that would have fitted."""
    relabelled: list[str] = field(default_factory=list)
    recounted: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            *self.notes,
            *_listing("Rows matched by label", self.relabelled),
            *_listing("Counted anew from this data", self.recounted),
            *_listing("Excluded", self.excluded),
            *_mismatches(self, lambda name: True),
        ]
        return "\n  ".join([f"Loaded {len(self.loaded)} weights from {self.source}.", *lines])


class _Misfit(Exception):
    """How one weight of the source differs from the model's."""


def transfer(
    task: Task,
    source: Weights,
    exclude: Sequence[str],
    renames: Mapping[str, str] | None,
    is_pretrained: Callable[[str, Tensor], bool],
    option: str,
) -> LoadReport:
    """Overwrites the model's weights, unless there is a mismatch that `exclude` does not name.

    A weight on the meta device gets its values when a state is made, and then only this process's share.

    Args:
        is_pretrained: (name in `source.unstored`, the model's weight) -> whether the two are the same.
        option: What messages put before "exclude", "renames" and "part".
    """
    weights, aliases = layout.weights_of(task.model), matching.spellings(task.model)
    source, found = _best_reading(task, source, renames)
    changes = labels.relabellings(task, source.assets)
    report = LoadReport(source.title, notes=[*source.notes, *_label_notes(task, source, changes)])
    if source.settings:
        needed = ", ".join(f"{key}={value}" for key, value in source.settings.items())
        report.notes.append(f"They are made for these settings: {needed}.")
    claimed = {piece for rules in found.rules.values() for rule in rules for piece in rule.names}
    unclaimed = {entry: name for name, entry in found.entries.items() if name not in claimed}
    report.unused.extend(unclaimed)
    known_as = {entry: [entry, name] for entry, name in unclaimed.items()} | aliases
    patterns.require_matches(exclude, [s for group in known_as.values() for s in group], f"{option}exclude")

    def is_excluded(name: str) -> bool:
        return any(patterns.matches(spelling, exclude) for spelling in known_as[name])

    recount = task.statistics if any(change.changes_labels for change in changes.values()) else ()
    optional, values, casts = layout.optional_names(task.model), {}, set[str]()
    for name, weight in weights.items():
        axes = _label_axes(task, aliases[name], changes)
        if patterns.matches(name, recount):
            report.recounted.append(name)
        elif name in optional and not (name.endswith("num_batches_tracked") and found.present(name)):
            continue
        elif not found.present(name):
            report.missing.extend([] if patterns.matches(name, source.optional) else [name])
        else:
            try:
                value = _value(name, weight, source, found, axes, is_pretrained, casts)
            except _Misfit as misfit:
                report.mismatched[name] = str(misfit)
                continue
            if is_excluded(name):
                report.excluded.append(name)
                continue
            values[name] = value
            report.relabelled.extend([name] if axes else [])
    if faults := _mismatches(report, lambda name: not is_excluded(name)):
        raise InputError(_refusal(source, found, faults, option, nothing_fits=not values))
    if not values:
        raise InputError(f"{option}exclude leaves no weight to load from {source.title}.")
    with torch.no_grad():
        for name, value in values.items():
            if weights[name].is_meta:
                filling.promise(weights[name], value)
            else:
                weights[name].copy_(value)
    report.loaded.extend(values)
    report.notes.extend([f"Converted exactly from {', '.join(sorted(casts))}."] if casts else [])
    report.notes.extend(["Read in Flax's layout."] if found.flax else [])
    return report


def _best_reading(
    task: Task, source: Weights, renames: Mapping[str, str] | None
) -> tuple[Weights, matching.Matching]:
    """The level of the source's tree that has most of the model's names; the innermost among equals."""
    found = matching.match(task.model, [*source.tensors, *source.unstored], renames)
    if source.outer is None or found.hits == len(found.rules):
        return source, found
    return max((source, found), _best_reading(task, source.outer, renames), key=lambda pair: pair[1].hits)


def _label_notes(task: Task, source: Weights, changes: Mapping[str, labels.Relabelling]) -> list[str]:
    unknown = [key for key in labels.label_keys(task) if key not in (source.assets or {})]
    notes = [f"The {key}: {change}." for key, change in changes.items()]
    if unknown:
        notes.append(f"It does not name its {' or '.join(unknown)}, so their rows are taken in order.")
    return notes


def _label_axes(
    task: Task, aliases: Sequence[str], changes: Mapping[str, labels.Relabelling]
) -> dict[int, labels.Relabelling]:
    axes = (pair for alias in aliases for pair in task.label_axes.get(alias, {}).items())
    return {axis: changes[key] for axis, key in axes if key in changes}


def _value(
    name: str,
    weight: Tensor,
    source: Weights,
    found: matching.Matching,
    axes: Mapping[int, labels.Relabelling],
    is_pretrained: Callable[[str, Tensor], bool],
    casts: set[str],
) -> Tensor:
    """The weight's new value. Dtypes that it had to be converted from are added to `casts`."""
    rules = found.present(name)
    entries = [found.entries[rule.names[0]] for rule in rules]
    if axes or entries[0] in source.unstored:
        weight = filling.values_of(weight) if weight.is_meta else weight
        if weight.is_meta:
            raise _Misfit("it needs values of the model's own, and the model is on the meta device")
    if entries[0] in source.unstored:
        if not is_pretrained(entries[0], weight):
            raise _Misfit(_OTHER_BASE)
        return weight.detach()
    shape = labels.shape_before(name, weight, axes)
    value, *tied = (_joined(rule, source, found, shape, bool(axes)) for rule in rules)
    if not all(states.same_bits(value, other) for other in tied):
        raise _Misfit(f"tied here, but {' and '.join(entries)} differ")
    if isinstance(weight, torch.nn.Parameter) and value.isnan().any():
        raise _Misfit("it holds NaN")
    if value.dtype != weight.dtype:
        cast = value.to(weight.dtype) if _kind(value) == _kind(weight) else None
        if cast is None or not states.same_bits(cast.to(value.dtype), value):
            raise _Misfit(f"{_dtype(value)} does not fit exactly in the model's {_dtype(weight)}")
        casts.add(_dtype(value))
    # It keeps its dtype until it is copied, so that a mapped file's values take no memory before.
    return labels.carried_over(weight, value.to(weight.dtype), axes) if axes else value


def _joined(
    rule: Rule, source: Weights, found: matching.Matching, shape: tuple[int, ...], relabelled: bool
) -> Tensor:
    pieces = {name: source.tensors[found.entries[name]] for name in rule.names}
    expected = tuple(shape[axis] for axis in rule.axes) if relabelled else rule.fitted(pieces).shape
    for name, piece in pieces.items():
        if piece.layout != torch.strided or piece.is_meta or piece.is_quantized:
            raise _Misfit("it is sparse, quantized or without data")
        if tuple(piece.shape) != expected:
            subject = f"{name} is " if found.flax else ""
            raise _Misfit(f"{subject}{list(piece.shape)}, not {list(expected)}")
    return rule.join(pieces, shape).detach()


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _mismatches(report: LoadReport, shown: Callable[[str], bool]) -> list[str]:
    misfits = {name: how for name, how in report.mismatched.items() if shown(name)}
    different = [f"{name} ({how})" for name, how in misfits.items() if how != _OTHER_BASE]
    if base := [name for name, how in misfits.items() if how == _OTHER_BASE]:
        different.append(f"{listed(base, 4)} ({_OTHER_BASE})")
    return [
        *_listing("Missing from it", list(filter(shown, report.missing))),
        *_listing("Not in the model", list(filter(shown, report.unused))),
        *([f"Different ({len(misfits)}): {', '.join(different)}."] if misfits else []),
    ]


def _listing(heading: str, names: Sequence[str]) -> list[str]:
    return [f"{heading} ({len(names)}): {', '.join(names)}."] if names else []


def _refusal(
    source: Weights, found: matching.Matching, faults: Sequence[str], option: str, nothing_fits: bool
) -> str:
    remedy = f"Name these in {option}exclude to go on without them, or pair names up in {option}renames."
    roots = {name.partition(".")[0] for name in found.entries}
    if nothing_fits and len(roots) == 1:
        rename = f":{min(roots)}" if option else {"": min(roots)}
        remedy += f" All its names start alike: try {option}renames={rename}."
    elif nothing_fits:
        remedy += f" If the weights lie deeper in the source, say where in {option}part."
    layout_name = ", read in Flax's layout," if found.flax else ""
    return "\n  ".join([f"{source.title}{layout_name} does not fit the model.", *faults]) + f"\n{remedy}"
