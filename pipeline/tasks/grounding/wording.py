"""The words that ask for things: class names as prompts say them, and the phrases of a free caption."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data import records
from pipeline.data.files import existing_path, find_path
from pipeline.data.records import name_key
from pipeline.data.text import parse_json, read_json, read_lines
from pipeline.tasks.grounding.samples import Category, Phrase, Span

SEPARATOR = ". "

_LINKING_WORDS = re.compile(
    r"[.,;:!?()\"](?!\d)|(?<![\w-])(?:an?|the|some|this|that|these|those|its|his|her|their|there|which|who"
    r"|is|are|was|were|has|have|and|or|but|while|with|without|in front of|on top of|(?:left|right) of"
    r"|next to|close to|in|inside|into|on|onto|at|by|to|from|near|beside|behind|between|above|below|under"
    r"|over)(?![\w-])",
    re.IGNORECASE,
)


class Wording(NamedTuple):
    """How a prompt says a class. Only `name` is positive."""

    prefix: str
    name: str
    suffix: str


def clean_name(name: str) -> str:
    """ "traffic_light" as "traffic light", "bat_(animal)" as "bat " and "car:door" as "door of car"."""
    whole, colon, part = name.partition(":")
    spoken = f"{part} of {whole}" if colon and whole and part and ":" not in part else name
    cleaned = re.sub(r"\(.*\)", "", spoken).replace("_", " ").replace("  ", " ")
    return cleaned if cleaned.strip() else name


def join_classes(classes: Sequence[Wording]) -> tuple[str, list[Span]]:
    """The prompt, and where each name is in it."""
    spans, start = [], 0
    for wording in classes:
        spans.append((start + len(wording.prefix), start + len(wording.prefix) + len(wording.name)))
        start += len("".join(wording)) + len(SEPARATOR)
    return SEPARATOR.join(map("".join, classes)), spans


def wordings(categories: Sequence[Category], overrides: Mapping[str, Sequence[str]]) -> list[Wording]:
    """`overrides` is keyed by `name_key`."""
    return [Wording(*overrides.get(name_key(name), ("", clean_name(name), ""))) for _, name in categories]


def read_class_prompts(written: str, root: Path, categories: Sequence[Category]) -> dict[str, Wording]:
    """`data.class_prompts`: JSON or a JSON file, with an entry for some class names or for every class."""
    key, names = "config.data.class_prompts", [category.name for category in categories]
    if written.lstrip().startswith(("{", "[")):
        entries = parse_json(written, key)
    else:
        entries = read_json(find_path(root, written) or existing_path(written, key))
    known, overrides = set(map(name_key, names)), {}
    with records.located(key):
        if isinstance(entries, list):
            entries = dict(zip(names, records.sequence(entries, "it", len(names)), strict=True))
        for name, entry in records.mapping(entries, "it").items():
            if name_key(name) not in known:
                raise InputError(f"{name!r} is not a class of the data.{did_you_mean(name, names)}")
            overrides[name_key(name)] = _read_wording(entry, name)
    return overrides


def _read_wording(entry: Any, name: str) -> Wording:
    parts = entry if isinstance(entry, dict) else {"name": entry}
    if not (parts.keys() <= set(Wording._fields) and all(isinstance(part, str) for part in parts.values())):
        raise InputError(f"the entry for {name!r} should be text, or an object of prefix, name and suffix.")
    prefix, suffix = parts.get("prefix", "").strip(), parts.get("suffix", "").strip()
    spoken = records.text(parts.get("name", clean_name(name)), f"the name for {name!r}")
    return Wording(prefix and f"{prefix} ", spoken, f" {suffix}" if suffix[:1].isalnum() else suffix)


def read_class_names(written: str) -> list[str]:
    """`predict.classes`: names with commas between, or a text file with one a line."""
    key = "config.predict.classes"
    if written.lower().endswith((".txt", ".names")):
        names = [line for _, line in read_lines(existing_path(written, key))]
    else:
        names = [name for name in written.split(",") if name.strip()]
    if not names:
        raise InputError(f"{key}={written!r} names no class. Write, for example, 'cat,traffic light'.")
    return [records.text(name, key) for name in names]


def split_caption(written: str) -> tuple[str, list[Phrase]]:
    """`predict.caption` and its phrases: those in [brackets], or else what lies between linking words."""
    if re.search("[\ud800-\udfff]", written):
        raise InputError(
            f"config.predict.caption={written!a} is not UTF-8 text. Check the terminal's encoding."
        )
    pieces = re.split(r"\[([^\[\]]*)\]", written)
    caption = "".join(pieces)
    if "[" in caption or "]" in caption:
        raise InputError(f"config.predict.caption={written!r} has a bracket without its partner.")
    if len(pieces) > 1:
        ends = [len("".join(pieces[: count + 1])) for count in range(len(pieces))]
        spans = list(zip(ends[::2], ends[1::2], strict=False))
    else:
        links = _LINKING_WORDS.finditer(caption)
        edges = [0, *(edge for match in links for edge in match.span()), len(caption)]
        spans = list(zip(edges[::2], edges[1::2], strict=True))
    words = re.compile(r"\S(?:.*\S)?", re.DOTALL)
    phrases: list[Phrase] = [(match.span(),) for span in spans if (match := words.search(caption, *span))]
    if not phrases:
        raise InputError(f"config.predict.caption={written!r} has no phrase to find. Put each in [brackets].")
    return caption, phrases
