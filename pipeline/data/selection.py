"""Choosing examples: the splits that a command asks for, and the items that a list file names."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pipeline.core.errors import InputError, did_you_mean, listed
from pipeline.core.task import Request
from pipeline.data import records
from pipeline.data.files import folded, portable
from pipeline.data.records import Tally
from pipeline.data.splits import kind_of

T = TypeVar("T")
Item = TypeVar("Item", bound=Hashable)

_MOST_NAMES_FOR_A_HINT = 10_000


def whole_split(request: Request) -> str | None:
    """The name of the one split that holds all the data, if the request asks for it undivided."""
    if request.mode == "predict":
        return "predict"
    return "all" if request.mode == "eval" and request.split == "all" else None


def scored_kinds(request: Request) -> list[str]:
    return [request.split] if request.mode == "eval" and request.split else ["val", "test"]


def kinds_to_read(request: Request, carves: bool) -> list[str]:
    """For a task that reads each split apart. `carves` says whether validation comes out of train."""
    kinds = scored_kinds(request)
    return ["train", *kinds] if request.assets is None or (carves and "val" in kinds) else kinds


def requested_splits(
    request: Request,
    root: Path,
    read_whole: Callable[[], T],
    read_splits: Callable[[], Mapping[str, T]],
    *,
    scores_untrained: bool = False,
    trainable: str = "split",
) -> dict[str, T]:
    """The splits that the request works on. With no run to take labels from, train is among them.

    Args:
        scores_untrained: The task can score weights that come without a run on data without a train split.
        trainable: What training data has to hold, for the error when there is none.
    """
    whole = whole_split(request)
    chosen = {whole: read_whole()} if whole else {}
    if whole and request.assets is not None:
        return chosen
    splits, trains = read_splits(), request.mode not in ("eval", "predict")
    found = f"splits found: {listed(splits) or 'none'}"
    if "train" not in splits and request.assets is None and (trains or not scores_untrained):
        raise InputError(f"{root} has no training {trainable} ({found}). Name it in config.data.train.")
    if trains:
        return dict(splits)
    kinds = scored_kinds(request)
    chosen = chosen or {name: items for name, items in splits.items() if kind_of(name) in kinds}
    if not chosen:
        raise InputError(
            f"{root} has no {' or '.join(kinds)} split ({found}). Name one in config.data.{kinds[0]}, or "
            "score all the data with --split=all."
        )
    return {"train": splits["train"], **chosen} if request.assets is None and "train" in splits else chosen


def listed_items(
    path: Path,
    lines: Iterable[tuple[int, str]],
    by_name: Mapping[str, Sequence[Item]],
    tally: Tally,
    thing: str,
    by_id: Mapping[int | str, Sequence[Item]] | None = None,
) -> list[Item]:
    """The items that the numbered `lines` of a list file name, with or without folders and suffix.

    `by_name` has `folded` keys. `thing` is what an item is called in errors, such as "annotated image".
    """
    selected: dict[Item, None] = {}
    for number, line in lines:
        name = portable(folded(line))
        matches = next((by_name[key] for key in (str(name), name.name, name.stem) if key in by_name), None)
        matches = matches or (by_id.get(records.identifier(line, "the line")) if by_id else None)
        if not matches:
            hint = did_you_mean(name.stem, by_name) if len(by_name) < _MOST_NAMES_FOR_A_HINT else ""
            raise InputError(f"{path}, line {number}: no {thing} is called {line[:200]!r}.{hint}")
        if len(matches) > 1:
            raise InputError(f"{path}, line {number}: {len(matches)} {thing}s are called {line!r}.")
        tally.add(f"Repeated lines in {path.name}, used once", line, int(matches[0] in selected))
        selected[matches[0]] = None
    if not selected:
        raise InputError(f"{path} is empty. List one {thing} a line, or remove the file.")
    return list(selected)
