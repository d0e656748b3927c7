"""What the user is told about the data: its size, how its keys aligned, and what the limits cut."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.core.errors import listed
from pipeline.tasks.kie.alignment import APPROXIMATE, LITERAL, LOOSE
from pipeline.tasks.kie.documents import Document
from pipeline.tasks.kie.splits import Entry
from pipeline.tasks.kie.tagging import Tagger
from pipeline.tasks.kie.vocabulary import Vocabulary

_PICK_LIMITS = (70, 50)


def contents(
    root: Path,
    entries: Sequence[Entry],
    entities: Sequence[str],
    vocabulary: Vocabulary,
    splits: Mapping[str, Sequence[Document]],
    tagging: str | None,
) -> list[str]:
    read_as = " and ".join(sorted({entry.format for entry in entries})) + (f", {tagging}" if tagging else "")
    lines = [
        f"Read {root} as {read_as}; the model has {len(vocabulary.characters) - 1:,} characters, "
        f"{len(vocabulary.words) - 1:,} words and the entities {listed(entities)}."
    ]
    for name, documents in splits.items():
        boxes, characters = sum(len(d.boxes) for d in documents), sum(d.length for d in documents)
        spans = f", {sum(len(d.spans) for d in documents):,} gold spans" if tagging else ""
        if listed_entities := sum(len(d.entities or ()) for d in documents):
            spans += f", {listed_entities:,} entities"
        lines.append(
            f"{name}: {len(documents):,} documents, {boxes:,} boxes, {characters:,} characters{spans}"
        )
    return lines


def alignment(tagger: Tagger) -> list[str]:
    lines = []
    for entity in tagger.entities:
        ways = {way: count for way in (LITERAL, LOOSE, APPROXIMATE) if (count := tagger.found[entity, way])}
        if total := sum(ways.values()) + tagger.found[entity, None]:
            how = ", ".join(f"{count:,} {way}" for way, count in ways.items())
            lines.append(
                f"{entity}: {sum(ways.values()):,} of {total:,} keys aligned" + (how and f" ({how})")
            )
    return lines


def cuts(documents: Sequence[Document], data: Any, always: bool) -> list[str]:
    """For documents that are still whole: what the limits cut, and with `always` what PICK's would."""
    own = _cut(documents, data.max_boxes, data.max_box_chars)
    limits = f"config.data.max_boxes={data.max_boxes} and max_box_chars={data.max_box_chars}"
    lines = [f"{limits} cut {own or 'nothing'}."]
    if not always:
        return lines if own else []
    most, longest = max(len(d.boxes) for d in documents), max(len(b.text) for d in documents for b in d.boxes)
    return [
        f"The largest document has {most} boxes, and the longest box {longest} characters.",
        *lines,
        "PICK's limits of {} and {} would cut {}.".format(
            *_PICK_LIMITS, _cut(documents, *_PICK_LIMITS) or "nothing"
        ),
    ]


def _cut(documents: Sequence[Document], max_boxes: int, max_chars: int) -> str:
    boxes = {d.id: len(d.boxes) - max_boxes for d in documents if len(d.boxes) > max_boxes}
    lost = {d.id: sum(max(len(box.text) - max_chars, 0) for box in d.boxes[:max_boxes]) for d in documents}
    characters = {name: count for name, count in lost.items() if count}
    return " and ".join(
        f"{sum(counts.values()):,} {what} from {len(counts):,} documents ({listed(counts, 3)})"
        for what, counts in (("boxes", boxes), ("characters", characters))
        if counts
    )
