"""Dividing the examples that were read into splits. What has no known role is not trained on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pipeline.data.files import folded
from pipeline.data.records import Tally
from pipeline.data.splits import in_order, is_trainval, kind_of, open_splits, role_of, split_of

T = TypeVar("T", bound=Hashable)


class Contents(NamedTuple):
    """What one annotation file holds."""

    items: Sequence[Any]
    """Each has a `name`: its picture's or its sound's."""
    splits: Mapping[str, Sequence[Any]]
    """The splits that the file itself defines, if any."""

    def of(self, split: str) -> Sequence[Any]:
        """What the file gives when it is chosen for that split."""
        return self.splits.get(kind_of(split), []) if len(self.splits) > 1 else self.items


def own_splits(items: Iterable[T], subset_fn: Callable[[T], str]) -> dict[str, list[T]]:
    """The splits of items that each name their subset, such as "Validation". Empty if none names a split.

    A subset with another name is the training data if nothing else could be.
    """
    subsets = defaultdict(list)
    for item in items:
        subsets[subset_fn(item)].append(item)
    roles = {name: split_of(name) for name in subsets}
    unknown = [name for name, role in roles.items() if role is None]
    if len(unknown) == len(roles):
        return {}
    if len(unknown) == 1 and "train" not in roles.values():
        roles[unknown[0]] = "train"
    splits: dict[str, list[T]] = defaultdict(list)
    for name, members in subsets.items():
        if role := roles[name]:
            splits[role] += members
    return dict(splits)


def default_file(spare: Iterable[Path], root: Path) -> Path | None:
    """Of the files that are in no split: the one called trainval, or else the only one with no role."""
    unknown = [path for path in spare if role_of(path, root) is None]
    candidates = [path for path in unknown if _is_trainval(path, root)] or unknown
    return candidates[0] if len(candidates) == 1 else None


def divide(
    root: Path,
    data: Any,
    chosen: Mapping[str, Sequence[Path]],
    contents: Mapping[Path, Contents],
    tally: Tally,
    *,
    unread: Collection[Path] = (),
    lists: Collection[Path] = (),
    select_fn: Callable[[Path], Sequence[Any]] = lambda path: (),
) -> dict[str, list[Any]]:
    """The examples of each split.

    Args:
        root: The data's folder.
        data: `config.data`.
        chosen: Each split's annotation files, which are keys of `contents`, or its lists.
        contents: Of the annotation files that were read.
        tally: Counts the files that are not used.
        unread: The other annotation files.
        lists: The split lists that were found.
        select_fn: A list -> the examples that it names.
    """
    splits = {
        split: [
            item
            for path in paths
            for item in (contents[path].of(split) if path in contents else select_fn(path))
        ]
        for split, paths in chosen.items()
    }
    by_list = [split for split, paths in chosen.items() if any(path not in contents for path in paths)]
    if "train" in splits and "train" not in by_list:  # A list may set examples of the training file aside.
        listed = {item for split in by_list for item in splits[split]}
        splits["train"] = [item for item in splits["train"] if item not in listed]

    used = {path for paths in chosen.values() for path in paths}
    spare = [path for path in dict.fromkeys([*contents, *unread]) if path not in used]
    dividing = [path for path in spare if path in contents and len(contents[path].splits) > 1]
    default = default_file(spare, root) or (dividing[0] if len(dividing) == 1 else None)
    if default and default in contents:
        (items, defined), lacking = contents[default], open_splits(chosen, data)
        if not defined and "train" in lacking:
            filed = [item for split in chosen if split not in by_list for item in splits[split]]
            if _is_trainval(default, root) or not _repeats(items, filed):
                defined = {"train": within_trainval(items, lists, select_fn)}
            else:
                tally.add("Annotation files of unknown role that repeat names of another split", default.name)
        held = {item for members in splits.values() for item in members}
        remaining = {
            split: [item for item in defined.get(split, ()) if item not in held] for split in lacking
        }
        splits |= {split: members for split, members in remaining.items() if members}

    held = {item for members in splits.values() for item in members}
    for path in spare:
        if path not in contents or held.isdisjoint(contents[path].items):
            tally.add("Annotation files that no split uses", path.relative_to(root) if path != root else path)
    return in_order(splits)


def with_remainder(
    splits: Mapping[str, list[T]],
    items: Iterable[T],
    lists: Collection[Path],
    select_fn: Callable[[Path], Sequence[T]],
) -> tuple[dict[str, list[T]], list[T]]:
    """(the splits, the items that none holds). With no training split, what the others leave becomes one."""
    held = {item for members in splits.values() for item in members}
    rest = [item for item in items if item not in held]
    train = [] if "train" in splits else within_trainval(rest, lists, select_fn)
    held.update(train)
    return in_order({**splits, "train": train} if train else splits), [one for one in rest if one not in held]


def within_trainval(
    items: Sequence[T], lists: Iterable[Path], select_fn: Callable[[Path], Sequence[T]]
) -> list[T]:
    """The items, or only those that a list called trainval names if there is one."""
    joint = [path for path in lists if is_trainval(path.stem)]
    named = {item for path in joint for item in select_fn(path)}
    return [item for item in items if item in named or not joint]


def _is_trainval(path: Path, root: Path) -> bool:
    return is_trainval(str(path.relative_to(root)))


def _repeats(items: Iterable[Any], others: Iterable[Any]) -> bool:
    return not {folded(other.name) for other in others}.isdisjoint(folded(item.name) for item in items)
