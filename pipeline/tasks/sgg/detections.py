"""A detector's boxes, from COCO results files, joined to scenes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, did_you_mean, listed
from pipeline.data import records
from pipeline.data.boxes import clip
from pipeline.data.coco import id_field, read_bbox
from pipeline.data.files import existing_path, find_path, folded, portable
from pipeline.data.records import Tally, located
from pipeline.data.splits import split_of
from pipeline.data.text import read_json
from pipeline.tasks.sgg.scenes import NameMatcher, Scene, make_detections

Found = tuple[Sequence[float], str, float]
"""One detection: its (x1, y1, x2, y2) box, class name and score."""


class DetectionFilter:
    """Keeps each image's best detections of known classes, and counts the others."""

    def __init__(self, classes: Sequence[str], data: Any, tally: Tally) -> None:
        self._classes, self._data, self._tally = classes, data, tally
        self._label_of = NameMatcher(classes)
        self._renamed = _read_class_map(data.class_map, classes)
        self._unmatched: Counter[str] = Counter()
        self._matched: set[int] = set()

    def attach(self, scene: Scene, found: Sequence[Found]) -> Scene:
        labels = [self._renamed.get(folded(name)) or self._label_of(name) for _, name, _ in found]
        self._unmatched.update(name for (_, name, _), label in zip(found, labels, strict=True) if not label)
        self._matched.update(filter(None, labels))
        boxes, known, scores = make_detections(
            [box for box, _, _ in found], labels, [score for *_, score in found]
        )
        confident = np.flatnonzero((known > 0) & (scores >= self._data.min_score))
        kept = confident[np.argsort(-scores[confident], kind="stable")][: self._data.max_detections]
        self._tally.add(
            "Detections below config.data.min_score", count=int((known > 0).sum()) - len(confident)
        )
        self._tally.add("Detections beyond config.data.max_detections", count=len(confident) - len(kept))
        self._tally.add("Images with no detection", scene.name, count=int(not len(kept)))
        boxes = boxes[kept]
        if scene.image is not None:
            boxes = clip(boxes, scene.width, scene.height)
        return replace(scene, detections=make_detections(boxes, known[kept], scores[kept]))

    def report(self) -> None:
        """Call once, after the last image."""
        unmatched = listed((f"{name} ({count:,})" for name, count in self._unmatched.most_common()), 100)
        remedy = "config.data.class_map=theirs:ours,... renames them"
        if self._unmatched and not self._matched:
            raise InputError(
                f"No detected class ({unmatched}) is one of the data's ({listed(self._classes[1:])}); "
                f"{remedy}."
            )
        self._tally.add(
            f"Detections dropped for an unmatched class ({remedy})", unmatched, self._unmatched.total()
        )
        unseen = [name for label, name in enumerate(self._classes) if label and label not in self._matched]
        self._tally.add("Classes that nothing was detected as", listed(unseen), len(unseen))


def _read_class_map(written: str, classes: Sequence[str]) -> dict[str, int]:
    label_of = NameMatcher(classes)
    renamed = {}
    for entry in filter(str.strip, written.split(",")):
        theirs, _, ours = (part.strip() for part in entry.replace("=", ":").partition(":"))
        if not label_of(ours):
            raise InputError(
                f"config.data.class_map: {entry.strip()!r} should be a detector's class, a colon and one of "
                f"the data's classes ({listed(classes[1:])}).{did_you_mean(ours, classes[1:])}"
            )
        renamed[folded(theirs)] = label_of(ours)
    return renamed


def detection_files(written: str, root: Path) -> list[Path]:
    """The files that `data.detections` names, with commas between: as given, or else under `root`."""
    names = (
        [written]
        if Path(written).is_file()
        else [name.strip() for name in written.split(",") if name.strip()]
    )
    under_root = (None if Path(name).exists() else find_path(root, name) for name in names)
    return [
        path or existing_path(name, "config.data.detections")
        for name, path in zip(names, under_root, strict=True)
    ]


def read_detections(paths: Sequence[Path], scenes: Sequence[Scene], tally: Tally) -> dict[Scene, list[Found]]:
    """The detections of each scene that has some. A record's names win over its ids."""
    finder = _SceneFinder(scenes)
    found: dict[Scene, list[Found]] = defaultdict(list)
    for path in paths:
        document, split = read_json(path), split_of(path.stem)
        with located(path):
            for position, record in enumerate(_records(document)):
                with located(f"record {position}"):
                    scene = finder.find(records.mapping(record, "a detection"), split)
                    if scene is None:
                        tally.add("Detections on images that are not in use", _image_of(record))
                    else:
                        found[scene].append(_read_detection(record, scene))
    return found


def _records(document: Any) -> Iterator[Any]:
    """A list of results as it is, or the annotations of a whole COCO file with their names filled in."""
    if not isinstance(document, dict):
        yield from records.sequence(document, "a COCO results file")
        return
    tables = {}
    for table, id_key, name, key in (
        ("images", "image_id", "file_name", "file_name"),
        ("categories", "category_id", "name", "category_name"),
    ):
        entries = records.sequence(document.get(table, []), table)
        tables[id_key, key] = {id_field(entry, "id"): records.field(entry, name) for entry in entries}
    for record in records.sequence(records.field(document, "annotations"), "annotations"):
        yield {key: names.get(id_field(record, id_key)) for (id_key, key), names in tables.items()} | record


def _image_of(record: dict[str, Any]) -> object:
    return record.get("file_name") or record["image_id"]


def _read_detection(record: dict[str, Any], scene: Scene) -> Found:
    box = read_bbox(record)
    score = records.number(records.field(record, "score"), "score")
    if not 0 <= score <= 1:
        raise InputError(f"score is {score}; it should be a probability, from 0 to 1.")
    if record.get("category_name"):
        return box, records.text(record["category_name"], "category_name"), score
    class_id = id_field(record, "category_id")
    return box, scene.source.class_names.get(class_id, f"id {class_id}"), score


class _SceneFinder:
    def __init__(self, scenes: Sequence[Scene]) -> None:
        self._by_id: dict[int | str, list[Scene]] = defaultdict(list)
        self._by_stem: dict[str, list[Scene]] = defaultdict(list)
        for scene in scenes:
            self._by_id[scene.id].append(scene)
            self._by_stem[folded(portable(scene.name).stem)].append(scene)
        self._known: dict[tuple[object, ...], Scene | None] = {}

    def find(self, record: dict[str, Any], split: str | None) -> Scene | None:
        """The record's scene. `split` is the one in the results file's name."""
        name = records.text(record["file_name"], "file_name") if record.get("file_name") else None
        image_id = None if name else id_field(record, "image_id")
        key = name, image_id, split
        if key not in self._known:
            matches = self._named(name) if name else self._by_id.get(image_id, [])  # type: ignore[arg-type]
            if split and (len(matches) > 1 or not name):
                matches = [scene for scene in matches if scene.source.split in (None, split)]
            if len(matches) > 1:
                raise InputError(
                    f"the image {name or image_id!r} could be any of "
                    f"{listed(f'{scene.name} in {scene.source.path}' for scene in matches)}. Give each "
                    "record a distinct file_name, or use one results file for each split, with the "
                    "split in its name."
                )
            self._known[key] = matches[0] if matches else None
        return self._known[key]

    def _named(self, name: str) -> list[Scene]:
        wanted = portable(folded(name))
        matches = self._by_stem.get(wanted.stem) or self._by_stem.get(wanted.name, [])
        # Images of one name are told apart by as many of their folders as the record gives.
        for depth in range(1, len(wanted.parts) + 1):
            closer = [
                scene
                for scene in matches
                if portable(folded(str(scene.image or scene.name))).parts[-depth:] == wanted.parts[-depth:]
            ]
            matches = closer or matches
        return matches
