"""A detector's boxes, from COCO results files or YOLO's text files, joined to scenes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.data import records, yolo
from pipeline.data.boxes import plain_iou
from pipeline.data.coco import id_field, read_bbox
from pipeline.data.files import existing_path, find_path, folded, list_files
from pipeline.data.lookup import Names
from pipeline.data.records import Tally, located, name_key
from pipeline.data.splits import role_of, split_of
from pipeline.data.text import read_json
from pipeline.tasks.sgg.detections import Found
from pipeline.tasks.sgg.scenes import BACKGROUND, Scene, Source

IDS, FROM_ZERO = "ids", "from_zero"
_MOST_CLASSES = 10**6
_COMPARED_SCENES = 500
_SAME_BOX_IOU = 0.5


class _Record(NamedTuple):
    box: Sequence[float]
    score: float
    name: str | None
    class_id: int | str | None = None
    """Only where there is no name."""
    from_zero: bool = False
    """Whether its format numbers the classes from 0."""


def read_detections(
    written: str, meaning: str, root: Path, scenes: Sequence[Scene], classes: Sequence[str], tally: Tally
) -> dict[Scene, list[Found]]:
    """The detections of each scene that has some. A record's names win over its ids.

    Args:
        written: `data.detections`: files or folders, with commas between.
        meaning: `data.detection_classes`: what a class id stands for.
        root: Where paths start from, unless they exist as they are written.
        scenes: With their sizes.
        classes: The names of the scenes' labels.
        tally: Counts what is left out.
    """
    finder, found = _SceneFinder(scenes), defaultdict(list)
    names = [written] if Path(written).exists() else filter(None, map(str.strip, written.split(",")))
    for path in (_path(name, root, "detections") for name in names):
        read = _yolo_records if path.is_dir() or path.suffix.lower() == ".txt" else _coco_records
        for scene, record in read(path, finder, tally):
            found[scene].append(record)
    own = (
        None
        if meaning in ("", IDS, FROM_ZERO)
        else yolo.read_names(_path(meaning, root, "detection_classes"))
    )
    namer = _Namer(meaning, own)
    if not meaning:
        _check_ids(found, namer, classes)
    return {
        scene: [(one.box, one.name or namer.name(one, scene.source), one.score) for one in members]
        for scene, members in found.items()
    }


def _path(name: str, root: Path, key: str) -> Path:
    under_root = None if Path(name).exists() else find_path(root, name)
    return under_root or existing_path(name, f"config.data.{key}")


class _Namer:
    def __init__(self, meaning: str, own_names: Sequence[str] | None) -> None:
        self._meaning, self._own_names = meaning, own_names

    def name(self, record: _Record, source: Source, shift: int = 0) -> str:
        class_id: Any = record.class_id + shift if isinstance(record.class_id, int) else record.class_id
        if self._meaning == IDS or not (self._meaning or record.from_zero):
            return source.class_names.get(class_id, f"id {class_id}")
        names = self._own_names or source.vocabulary.classes[1:]
        return (
            names[class_id] if isinstance(class_id, int) and 0 <= class_id < len(names) else f"id {class_id}"
        )


def _check_ids(found: Mapping[Scene, Sequence[_Record]], namer: _Namer, classes: Sequence[str]) -> None:
    """Refuses class ids that are evidently off by one, since every box would get its neighbour's class."""
    numbered = {scene: [one for one in members if one.name is None] for scene, members in found.items()}
    agreeing: Counter[int] = Counter()
    compared = 0
    for scene, members in list(numbered.items())[:_COMPARED_SCENES]:
        if not (members and len(scene.boxes)):
            continue
        fit = plain_iou(scene.boxes, np.array([one.box for one in members]))
        # Each true box is compared with the surest detection that lies on it.
        for label, row in zip(
            scene.labels, (fit > _SAME_BOX_IOU) * [1 + one.score for one in members], strict=True
        ):
            if row.any():
                compared += 1
                names = {
                    shift: namer.name(members[row.argmax()], scene.source, shift) for shift in (-1, 0, 1)
                }
                agreeing.update(
                    shift for shift in names if name_key(names[shift]) == name_key(classes[label])
                )
    shifts = [shift for shift in (1, -1) if agreeing[shift] > max(0.75 * compared, 2)]
    zero_is_no_class = any(
        one.class_id == 0 and not one.from_zero and scene.source.class_names.get(0, BACKGROUND) == BACKGROUND
        for scene, members in numbered.items()
        for one in members
    )
    if shifts or (zero_is_no_class and agreeing[0] <= compared / 2):
        raise InputError(
            f"config.data.detections: the class ids look one {'above' if shifts == [-1] else 'below'} the "
            f"annotations'. Say what they mean in config.data.detection_classes: {FROM_ZERO} if they count "
            f"the annotations' classes from 0, as YOLO does; the detector's data.yaml or list of names; "
            f"or {IDS} if they are the annotations' own ids."
        )


def _yolo_records(path: Path, finder: "_SceneFinder", tally: Tally) -> Iterator[tuple[Scene, _Record]]:
    """A text file for each image, named after it."""
    for file in list_files(path, {".txt"}, recursive=True) if path.is_dir() else [path]:
        if folded(file.name) == yolo.CLASS_FILE:
            continue
        with located(file):
            scene = finder.find(file.as_posix(), None, role_of(file.parent, path.parent.parent))
        if scene is None:
            tally.add("Files of detections on images that are not in use", file.name)
            continue
        if scene.size_is_guessed:
            raise InputError(
                f"{file}: YOLO's boxes are shares of the image's size, which {scene.source.path} does not "
                "give. Name the images' folder in config.data.images."
            )
        for line in yolo.read_boxes(file, _MOST_CLASSES, tally, scored=True):
            tally.add(
                "Detections with no score, given 1 (YOLO's save_conf writes it)",
                file.name,
                line.score is None,
            )
            with located(file):
                score = _checked_score(1.0 if line.score is None else line.score)
            box = (np.array(line.corners) * (scene.width, scene.height, scene.width, scene.height)).round(2)
            yield scene, _Record(box.tolist(), score, None, line.class_id, from_zero=True)


def _coco_records(path: Path, finder: "_SceneFinder", tally: Tally) -> Iterator[tuple[Scene, _Record]]:
    document, split = read_json(path), split_of(path.stem)
    with located(path):
        for position, record in enumerate(_results(document)):
            with located(f"record {position}"):
                named = records.mapping(record, "a detection").get("file_name")
                name = records.text(named, "file_name") if named else None
                scene = finder.find(name, None if name else id_field(record, "image_id"), split)
                if scene is None:
                    tally.add("Detections on images that are not in use", name or record["image_id"])
                    continue
                box = read_bbox(record)
                score = _checked_score(records.number(records.field(record, "score"), "score"))
                if record.get("category_name"):
                    yield scene, _Record(box, score, records.text(record["category_name"], "category_name"))
                else:
                    yield scene, _Record(box, score, None, id_field(record, "category_id"))


def _results(document: Any) -> Iterator[Any]:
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


def _checked_score(score: float) -> float:
    if not 0 <= score <= 1:
        raise InputError(f"score is {score}; it should be a probability, from 0 to 1.")
    return score


class _SceneFinder:
    def __init__(self, scenes: Sequence[Scene]) -> None:
        self._by_name = Names((str(scene.image or scene.name), scene) for scene in scenes)
        self._by_id: dict[int | str | None, list[Scene]] = defaultdict(list)
        for scene in scenes:
            self._by_id[scene.id].append(scene)
        self._known: dict[tuple[object, ...], Scene | None] = {}

    def find(self, name: str | None, image_id: int | str | None, split: str | None) -> Scene | None:
        """The scene with that name, or else that id. `split` is the one in the results' own name."""
        key = name, image_id, split
        if key not in self._known:
            matches = self._by_name.find(name) if name else self._by_id.get(image_id, [])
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
