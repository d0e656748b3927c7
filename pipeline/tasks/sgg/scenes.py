"""Scene graphs in memory, whatever file they came from. Label 0 is the background, in both vocabularies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.errors import InputError, listed
from pipeline.data.records import Tally, name_key

BACKGROUND = "__background__"


class Vocabulary(NamedTuple):
    """Names by label, each list starting with the background."""

    classes: Sequence[str]
    predicates: Sequence[str]


@dataclass(frozen=True, eq=False)
class Source:
    """An annotation file, or a folder of them."""

    path: Path
    vocabulary: Vocabulary
    class_names: Mapping[int | str, str]
    """By the file's own class ids, which a detector's results may use."""
    split: str | None = None
    """The split in the file's name. Image ids are often unique only within it."""
    scales_with_image: bool = False
    """Whether the boxes were stored relative to the image's long side."""
    scores_repeats: bool = True
    """Whether a relation that is written twice counts twice in evaluation."""


class Detections(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class Scene:
    source: Source
    id: int | str
    name: str
    """The image's file name, as the annotations write it."""
    width: int
    """0 while unknown, like the height."""
    height: int
    boxes: np.ndarray
    """float32 [objects, 4]: x1, y1, x2, y2 in pixels of the upright image."""
    labels: np.ndarray
    """[objects]"""
    relations: np.ndarray
    """[relations, 3]: subject box, object box, predicate."""
    image: Path | None = None
    detections: Detections | None = None
    size_is_guessed: bool = False
    """Whether the image is only taken to end where its boxes do."""

    @property
    def triplets(self) -> np.ndarray:
        """[relations, 3]: subject label, object label, predicate."""
        return np.column_stack([self.labels[self.relations[:, :2]], self.relations[:, 2]])


@dataclass(frozen=True)
class Annotations:
    """What a reader returns."""

    source: Source
    scenes: list[Scene]
    splits: Mapping[str, list[Scene]] = field(default_factory=dict)
    """The splits that the file itself defines."""


def make_scene(
    source: Source,
    image_id: int | str,
    name: str,
    size: tuple[int, int] = (0, 0),
    boxes: Any = (),
    labels: Any = (),
    relations: Any = (),
) -> Scene:
    return Scene(
        source,
        image_id,
        name,
        *size,
        np.asarray(boxes, np.float32).reshape(-1, 4),
        np.asarray(labels, np.int64),
        np.asarray(relations, np.int64).reshape(-1, 3),
    )


def make_detections(boxes: Any = (), labels: Any = (), scores: Any = ()) -> Detections:
    return Detections(
        np.asarray(boxes, np.float32).reshape(-1, 4),
        np.asarray(labels, np.int64),
        np.asarray(scores, np.float32),
    )


class NameMatcher:
    """Finds labels by name: exactly, or else whatever the case and whether words are joined by _ or -."""

    def __init__(self, names: Sequence[str]) -> None:
        labelled = list(enumerate(names))[:0:-1]  # Backwards, so that the first of equal names wins.
        self._exact = {name: label for label, name in labelled}
        self._loose = {name_key(name): label for label, name in labelled}

    def __call__(self, name: str) -> int:
        """The name's label, or 0 if it has none."""
        return self._exact.get(name) or self._loose.get(name_key(name), 0)


def merge_vocabularies(vocabularies: Iterable[Vocabulary]) -> Vocabulary:
    """The first vocabulary, followed by the names that only later ones have."""
    merged = [BACKGROUND], [BACKGROUND]
    for vocabulary in vocabularies:
        for known, names in zip(merged, vocabulary, strict=True):
            label_of = NameMatcher(known)
            known.extend(name for name in dict.fromkeys(names[1:]) if not label_of(name))
    return Vocabulary(*merged)


def relabel(scenes: Sequence[Scene], vocabulary: Vocabulary, tally: Tally) -> list[Scene]:
    """The scenes in the labels of `vocabulary`. What it has no name for is dropped and counted."""
    tables = {source: _label_tables(source, vocabulary) for source in {scene.source for scene in scenes}}
    return [_relabel(scene, tables[scene.source], tally) for scene in scenes]


def _label_tables(source: Source, vocabulary: Vocabulary) -> list[np.ndarray]:
    tables = []
    for kind, theirs, ours in zip(Vocabulary._fields, source.vocabulary, vocabulary, strict=True):
        tables.append(np.array(list(map(NameMatcher(ours), theirs))))
        if len(theirs) > 1 and not tables[-1].any():
            raise InputError(
                f"{source.path}: none of its {kind} ({listed(theirs[1:])}) is one that the model knows "
                f"({listed(ours[1:])}). Labels are matched by name: rename them, or train on this data."
            )
    return tables


def _relabel(scene: Scene, tables: Sequence[np.ndarray], tally: Tally) -> Scene:
    classes, predicates = tables
    labels, predicate = classes[scene.labels], predicates[scene.relations[:, 2]]
    if labels.all() and predicate.all():
        return replace(scene, labels=labels, relations=np.column_stack([scene.relations[:, :2], predicate]))
    names = scene.source.vocabulary
    known = labels > 0
    between_known = known[scene.relations[:, :2]].all(1)
    for label in scene.labels[~known]:
        tally.add("Boxes dropped because the model does not know their class", names.classes[label])
    tally.add("Relations dropped with those boxes", count=int((~between_known).sum()))
    for label in scene.relations[between_known & (predicate == 0), 2]:
        tally.add(
            "Relations dropped because the model does not know their predicate", names.predicates[label]
        )
    position = np.cumsum(known) - 1
    relations = np.column_stack([position[scene.relations[:, :2]], predicate])[
        between_known & (predicate > 0)
    ]
    return replace(scene, boxes=scene.boxes[known], labels=labels[known], relations=relations)
