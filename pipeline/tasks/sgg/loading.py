"""From the config and the request to the scenes that the task works on."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.core.task import Request
from pipeline.data import evidence, records
from pipeline.data.files import existing_path, find_path, folded, portable
from pipeline.data.images import images_to_predict
from pipeline.data.overlaps import Listing, report_overlaps
from pipeline.data.readings import Reading, read_or_recall
from pipeline.data.records import Tally
from pipeline.data.roots import data_root
from pipeline.data.selection import requested_splits
from pipeline.data.splits import keys_for
from pipeline.tasks.sgg import demo, formats
from pipeline.tasks.sgg.detection_files import read_detections
from pipeline.tasks.sgg.detections import DetectionFilter
from pipeline.tasks.sgg.detector import Detector
from pipeline.tasks.sgg.placing import find_images, image_finder, place
from pipeline.tasks.sgg.scenes import Scene, Source, Vocabulary, make_scene, merge_vocabularies, relabel
from pipeline.tasks.sgg.splits import (
    Corpus,
    FlatSplits,
    Splits,
    complete_splits,
    distinct_scenes,
    read_corpus,
    without_repeats,
)


@dataclass(frozen=True)
class Data:
    vocabulary: Vocabulary
    class_names: Mapping[int | str, str]
    """By the training annotations' own class ids."""
    uses_images: bool
    splits: Splits
    notes: list[str]
    reading: Reading = field(default_factory=Reading)


@dataclass(frozen=True)
class _Annotated:
    """What is remembered of a data folder. Detections are not, since a detector has a cache of its own."""

    format: str
    vocabulary: Vocabulary
    class_names: Mapping[int | str, str]
    uses_images: bool
    splits: FlatSplits
    notes: list[str]
    reading: Reading = field(default_factory=Reading)


def load_data(config: Any, request: Request) -> Data:
    """Every scene has the model's labels, a size, its image if there is one and, in sgdet, its detections."""
    assets, tally = request.assets, Tally()
    if assets is not None and request.mode == "export":
        return Data(_stored_vocabulary(assets), dict(assets["class_ids"]), assets["uses_images"], {}, [])
    count = config.data.demo_size
    write_demo = partial(demo.write_scenes, images=count) if count else None
    root = data_root(config, request, f"sgg-v{demo.VERSION}-{count}", write_demo)
    types = (_Annotated, FlatSplits, Source, Vocabulary)
    read = read_or_recall(_read_annotated, root, config, request, types=types, keys=("model.detector",))
    splits = read.splits.unflatten()
    if _needs_detections(config, request, read.format):
        scenes = distinct_scenes(splits)
        ready = _with_detections(scenes, read.vocabulary, root, config, request, tally)
        splits = _exchanged(splits, scenes, ready)
    splits |= {name: without_repeats(splits[name], tally) for name in splits if name != "train"}
    _check_splits(splits, root)
    notes = _describe(root, read.format, read.vocabulary, splits, read.uses_images)
    notes += read.notes + tally.lines()
    return Data(read.vocabulary, read.class_names, read.uses_images, splits, notes, read.reading)


def _read_annotated(root: Path, config: Any, request: Request) -> _Annotated:
    assets, tally = request.assets, Tally()
    corpus = _read(root, config, request, tally)
    splits = requested_splits(
        request,
        root,
        lambda: corpus.scenes,
        partial(complete_splits, corpus, _data_keys(root, config, request), tally),
        tally,
        trainable="split with a relation between two boxes",
    )
    if assets is None:
        vocabulary = merge_vocabularies(source.vocabulary for source in corpus.sources)
        class_names = corpus.sources[0].class_names
    else:
        vocabulary, class_names = _stored_vocabulary(assets), dict(assets["class_ids"])

    scenes = distinct_scenes(splits)
    images = _images(scenes, corpus, root, config, request)
    uses_images = bool(images) if assets is None else assets["uses_images"]
    ready = [
        place(relabelled, images.get(scene), config.data, tally)
        for scene, relabelled in zip(scenes, relabel(scenes, vocabulary, tally), strict=True)
    ]
    splits = _exchanged(splits, scenes, ready)
    report_overlaps(splits, _listing, tally, "Images", "picture" if images else "file name")
    if config.data.zero_shot:  # It is among the run's files, whose digest is remembered too.
        evidence.note_file(existing_path(config.data.zero_shot, "config.data.zero_shot"))
    flat = FlatSplits.of(splits)
    return _Annotated(corpus.format, vocabulary, class_names, uses_images, flat, tally.lines())


def _exchanged(splits: Splits, old: Sequence[Scene], new: Sequence[Scene]) -> Splits:
    successor = dict(zip(old, new, strict=True))
    return {name: [successor[scene] for scene in members] for name, members in splits.items()}


def digest(data: Data) -> str:
    """Identifies the annotations and detections by content, wherever they lie and however they are saved."""
    hashed = hashlib.sha256(json.dumps([data.vocabulary, data.uses_images]).encode())
    for name, scenes in data.splits.items():
        for scene in scenes:
            hashed.update(json.dumps([name, portable(scene.name).stem, scene.width, scene.height]).encode())
            for array in (scene.boxes, scene.labels, scene.relations, *(scene.detections or ())):
                hashed.update(array.tobytes())
    return hashed.hexdigest()[:32]


def _stored_vocabulary(assets: Mapping[str, Any]) -> Vocabulary:
    return Vocabulary(assets["classes"], assets["predicates"])


def _data_keys(root: Path, config: Any, request: Request) -> Any:
    """`config.data`, without what describes only the training folder when `--data` names another."""
    data = keys_for(root, config.data, request)
    if request.data is not None:
        if formats.detect(root, data.format) is None:
            data.format = "auto"
        evidence.note_kind(Path(data.images))
        if data.images.lower() != "none" and not (find_path(root, data.images) or Path(data.images).is_dir()):
            data.images = "auto"
        if request.mode == "predict":
            data.update(train="", val="", test="")
    return data


def _read(root: Path, config: Any, request: Request, tally: Tally) -> Corpus:
    data = _data_keys(root, config, request)
    if request.mode != "predict" or request.assets is None or formats.detect(root, data.format):
        return read_corpus(root, data, tally)
    source = Source(root, _stored_vocabulary(request.assets), dict(request.assets["class_ids"]))
    scenes = [
        make_scene(source, records.identifier(path.stem, str(path)), name)
        for name, path in images_to_predict(root).items()
    ]
    return Corpus("images", [source], scenes, {})


def _images(
    scenes: Sequence[Scene], corpus: Corpus, root: Path, config: Any, request: Request
) -> dict[Scene, Path]:
    if corpus.format == "images":
        return {scene: root / scene.name if root.is_dir() else root for scene in scenes}
    blind = request.assets is not None and not request.assets["uses_images"]
    if blind and request.mode != "predict" and not config.model.detector:
        return {}
    finder = image_finder(root, _data_keys(root, config, request).images)
    origin = {scene: name for name, members in corpus.splits.items() for scene in members}
    images = find_images({scene: origin.get(scene, "") for scene in scenes}, finder) if finder else {}
    named = config.data.images.lower() not in ("", "auto", "none") and request.data is None
    if not images and (named or (request.assets is not None and request.assets["uses_images"])):
        raise InputError(
            f"The model needs the images, such as {listed((scene.name for scene in scenes), 2)}, but "
            f"none is under {finder.folder_of('train') if finder else root}. Name their folder in "
            "config.data.images."
        )
    return images


def _needs_detections(config: Any, request: Request, format_name: str) -> bool:
    if request.mode == "predict":
        offered = bool(config.data.detections or config.model.detector)
        return format_name == "images" or (offered and config.model.protocol == "sgdet")
    if config.model.protocol != "sgdet" and (config.data.detections or config.model.detector):
        raise InputError(
            f"config.model.protocol={config.model.protocol} uses the true boxes, so "
            "config.data.detections and config.model.detector would be ignored. Set "
            "config.model.protocol=sgdet, or clear them."
        )
    return config.model.protocol == "sgdet"


def _with_detections(
    scenes: Sequence[Scene], vocabulary: Vocabulary, root: Path, config: Any, request: Request, tally: Tally
) -> list[Scene]:
    keep = DetectionFilter(vocabulary.classes, config.data, tally)
    written = config.data.detections
    if not (written or config.model.detector or config.data.root or request.data):
        written = str(root / demo.DETECTIONS)
    if written:
        by_scene = read_detections(
            written, config.data.detection_classes, root, scenes, vocabulary.classes, tally
        )
        if not by_scene:
            raise InputError(
                f"config.data.detections: no record of {written} is about an image of {root}, such as "
                f"{scenes[0].name!r} with id {scenes[0].id!r}. Records are matched by file_name, or "
                "else image_id."
            )
        found = [by_scene.get(scene, []) for scene in scenes]
    elif config.model.detector:
        images = [scene.image for scene in scenes if scene.image is not None]
        if not images:
            raise InputError(
                f"config.model.detector needs images, but {root} has none. Use config.data.detections."
            )
        found = Detector(config, request, keep.wanted_names()).detect_all(images)
    else:
        raise InputError(
            "The boxes have to come from a detector: name COCO results or YOLO's labels in "
            "--config.data.detections, or a Hugging Face detector in --config.model.detector (such as "
            "google/owlvit-base-patch32, which finds any class by its name)."
        )
    result = [keep.attach(scene, boxes) for scene, boxes in zip(scenes, found, strict=True)]
    keep.report()
    return result


def _listing(scene: Scene) -> Listing:
    labels = hash(tuple(array.tobytes() for array in (scene.boxes, scene.labels, scene.relations)))
    if scene.image is None:
        return Listing(scene.name, origin=folded(scene.name), labels=labels)
    return Listing(scene.name, [scene.image], labels=labels)


def _check_splits(splits: Splits, root: Path) -> None:
    for name, scenes in splits.items():
        if not scenes:
            raise InputError(f"{root}: the split {name} has no images.")
        if name in ("predict", "train"):
            continue
        if name != "test" and not any(len(scene.relations) for scene in scenes):
            raise InputError(
                f"{root}: the split {name} has no relation to score. --mode=predict needs no labels."
            )


def _describe(root: Path, name: str, vocabulary: Vocabulary, splits: Splits, uses_images: bool) -> list[str]:
    classes, predicates = (len(names) - 1 for names in vocabulary)
    lines = [f"Read {root} as {name}; the model has {classes} classes and {predicates} predicates."]
    for split, scenes in splits.items():
        boxes, relations = sum(len(s.boxes) for s in scenes), sum(len(s.relations) for s in scenes)
        line = f"{split}: {len(scenes):,} images, {boxes:,} boxes, {relations:,} relations"
        if detections := [scene.detections for scene in scenes if scene.detections is not None]:
            line += f", {sum(len(found.boxes) for found in detections):,} detections"
        unrelated = sum(not len(scene.relations) for scene in scenes) if split != "predict" else 0
        lines.append(
            line + (f"; {unrelated:,} images have no relation and are not scored" if unrelated else "")
        )
    if not uses_images:
        lines.append("No images are used: the model works from geometry and labels alone.")
    return lines
