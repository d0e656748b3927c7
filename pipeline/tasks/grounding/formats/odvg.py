"""ODVG: one JSON object a line, with `detection` or `grounding` boxes as (x1, y1, x2, y2)."""

import re
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.data import records
from pipeline.data.boxes import checked
from pipeline.data.coco import entries, id_field, read_size
from pipeline.data.files import list_files
from pipeline.data.records import Tally, located
from pipeline.data.splits import split_of
from pipeline.data.text import read_json, read_json_records
from pipeline.tasks.grounding.formats.common import NO_PHRASE, ClassIds, read_caption, read_phrase
from pipeline.tasks.grounding.samples import Annotations, Box, ClassList, Phrase, Sample, make_sample


def read(path: Path, tally: Tally) -> Annotations:
    classes = _Classes(path, tally)
    samples: list[Sample] = []
    for where, record in read_json_records(path):
        with located(where):
            name = records.text(records.field(record, "filename"), "filename")
            image_id = id_field(record, "image_id") if "image_id" in record else len(samples)
            size = read_size(record)
            if not (record.get("detection") or record.get("grounding")):
                raise InputError(f"it needs 'detection' or 'grounding' (the keys are: {listed(record)}).")
            parts = []
            if record.get("detection"):
                boxes = [classes.box(instance) for instance in entries(record["detection"], "instances")]
                parts.append(make_sample(path, image_id, name, size, boxes))
            if record.get("grounding"):
                caption, boxes = _read_grounding(record["grounding"], name, tally)
                parts.append(make_sample(path, image_id, name, size, boxes, caption))
            # Converters leave one part empty, and it would teach that the other's objects are absent.
            filled = [part for part in parts if len(part.boxes)] or parts
            tally.add(
                "Empty parts of records whose other part has boxes, left out", name, len(parts) - len(filled)
            )
            samples += filled
    if classes.mapped:
        return Annotations(samples, classes.mapped.categories)
    return Annotations(samples, classes.seen.categories, lists_classes=False)


class _Classes:
    """By the label map beside the file if there is one, or else by each instance's `category`."""

    def __init__(self, path: Path, tally: Tally) -> None:
        self._path, self._tally, self._looked = path, tally, False
        self.mapped: ClassIds | None = None
        self.seen = ClassList()

    def box(self, instance: Any) -> Box:
        corners = _corners(records.field(instance, "bbox"))
        if not self._looked:
            self.mapped, self._looked = _label_map(self._path, self._tally), True
        if self.mapped:
            return Box(corners, self.mapped(records.field(instance, "label"), "label"))
        if "category" not in instance:
            raise InputError("an instance has no 'category', and no *label_map*.json lies beside the file.")
        class_id = id_field(instance, "label") if "label" in instance else None
        return Box(corners, self.seen.add(records.text(instance["category"], "category"), class_id))


def _label_map(path: Path, tally: Tally) -> ClassIds | None:
    maps = [
        found for found in list_files(path.parent, {".json"}) if re.search("label.?map", found.name, re.I)
    ]
    if len(maps) > 1:
        own = [found for found in maps if found.stem.startswith(path.stem)]
        maps = own or [found for found in maps if split_of(found.stem) == split_of(path.stem)] or maps
    if len(maps) > 1:
        raise InputError(f"its label map could be {listed(maps)}. Name one {path.stem}_label_map.json.")
    if not maps:
        return None
    names = read_json(maps[0])
    with located(maps[0]):
        return ClassIds(records.mapping(names, "a label map").items(), tally)


def _read_grounding(grounding: Any, name: str, tally: Tally) -> tuple[str, list[Box]]:
    regions, boxes = entries(grounding, "regions"), []
    caption = read_caption(grounding["caption"]) if grounding.get("caption") else ""
    for position, region in enumerate(regions):
        with located(f"regions[{position}]"):
            written = records.sequence(records.field(region, "bbox"), "bbox")
            several = written if written and isinstance(written[0], list) else [written]
            if region.get("tokens_positive") and grounding.get("caption"):
                phrase = read_phrase(region["tokens_positive"], grounding["caption"])
            else:
                caption, phrase = _place(read_caption(records.field(region, "phrase")), caption, name, tally)
            tally.add(NO_PHRASE, name, 0 if phrase else len(several))
            boxes += [Box(_corners(corners), phrase) for corners in several if phrase]
    return read_caption(caption), boxes


def _place(words: str, caption: str, name: str, tally: Tally) -> tuple[str, Phrase]:
    """The caption, lengthened if it lacks the words, and where they are in it."""
    words = words.strip()
    places = [m.span() for m in re.finditer(rf"(?<!\w){re.escape(words)}(?!\w)", caption, re.IGNORECASE)]
    if places:
        tally.add(
            "Phrases with no span that occur twice; the first place is used", name, int(len(places) > 1)
        )
        return caption, (places[0],)
    tally.add("Phrases that their caption lacks, added to its end", name)
    if caption:
        caption += " " if caption.rstrip().endswith(".") else ". "
    return caption + words, ((len(caption), len(caption) + len(words)),)


def _corners(value: Any) -> tuple[float, float, float, float]:
    return checked(records.numbers(value, "bbox", 4), "[x1, y1, x2, y2]")
