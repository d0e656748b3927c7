"""Choosing which of a detector's boxes a scene gets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, did_you_mean, listed
from pipeline.data.boxes import clip
from pipeline.data.files import folded
from pipeline.data.records import Tally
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

    def wanted_names(self) -> list[str]:
        """What to ask an open-vocabulary detector for: each class, or the names that are renamed to it."""
        renamed = set(self._renamed.values())
        own = [name for label, name in enumerate(self._classes) if label and label not in renamed]
        return [*own, *self._renamed]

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
