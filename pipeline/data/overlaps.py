"""The check that every task makes of its splits: what is in two of them, and what is listed twice."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, TypeVar

from pipeline.data.files import content_keys
from pipeline.data.records import Tally

T = TypeVar("T")


class Listing(NamedTuple):
    """One example, as the check sees it."""

    name: str
    files: Sequence[Path] = ()
    """Its pictures or sounds. They are compared by content, so a link or a copy is the same file."""
    origin: Hashable = None
    """What else it must not share with another split, such as its route. It stands in for missing files."""
    question: Hashable = None
    """What is asked about the files. Several questions about one picture are no repeat."""
    labels: Hashable = None


def report_overlaps(
    splits: Mapping[str, Sequence[T]],
    listing_fn: Callable[[T], Listing],
    tally: Tally,
    things: str,
    shared: str,
) -> None:
    """Counts the examples that two splits share, and those that are listed twice.

    Args:
        splits: With train first.
        listing_fn: Describes an example.
        tally: Takes the counts.
        things: What examples are called, such as "Documents".
        shared: What they may have in common, such as "page".
    """
    listings = {name: list(map(listing_fn, items)) for name, items in splits.items() if name != "predict"}
    keys = content_keys(file for members in listings.values() for one in members for file in one.files)

    def marks(one: Listing) -> list[Hashable]:
        return [keys[file] for file in one.files] + ([] if one.origin is None else [one.origin])

    held = {name: {mark for one in members for mark in marks(one)} for name, members in listings.items()}
    for first, second in combinations([name for name in listings if name != "all"], 2):
        where = "trained on" if first == "train" else f"in {first}"
        for one in listings[second]:
            if not held[first].isdisjoint(marks(one)):
                tally.add(f"{things} of {second} whose {shared} is also {where}", one.name)

    first_labels: dict[Hashable, Hashable] = {}
    for name, members in listings.items():
        seen = set()
        for one in members:
            key = tuple(keys[file] for file in one.files) or one.origin, one.question
            if first_labels.setdefault(key, one.labels) != one.labels:
                tally.add(f"{things} of {name} that are listed before with different labels", one.name)
            elif key in seen:
                tally.add(f"{things} that {name} lists twice, and uses twice", one.name)
            seen.add(key)
