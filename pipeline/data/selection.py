"""Choosing examples: the splits that a command asks for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from pipeline.core.errors import InputError, listed
from pipeline.core.task import Request
from pipeline.data.records import Tally
from pipeline.data.splits import kind_of

T = TypeVar("T")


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
    tally: Tally,
    *,
    scores_untrained: bool = False,
    trainable: str = "split",
) -> dict[str, T]:
    """The splits that the request works on. With no run to take labels from, train is among them.

    Args:
        tally: What was left out so far, which may be why there is nothing to train on.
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
        missing = f"{root} has no training {trainable} ({found}). Name it in config.data.train."
        raise InputError("\n  ".join([missing, *tally.lines()]))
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
