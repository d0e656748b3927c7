"""Relationship detection on VRD, as Lu et al. (2016) score it, from the records of `--mode=predict`.

python -m benchmarks.sgg_vrd_detection --annotations=VRD/annotations_test.json --predictions=FILE

Unlike the task's `R@K`, a triplet hits at most one true relation, and the hits of all images are pooled.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from pipeline.data.boxes import inclusive_iou
from pipeline.data.records import Tally
from pipeline.tasks.sgg.formats import vrd
from pipeline.tasks.sgg.metrics import IOU_THRESHOLD
from pipeline.tasks.sgg.scenes import Scene

ANNOTATIONS = flags.DEFINE_string("annotations", None, "One of VRD's annotation files.", required=True)
PREDICTIONS = flags.DEFINE_string("predictions", None, "predictions.json for its images.", required=True)
_ROLES = ("subject", "object")


def hit_places(scene: Scene, triplets: Sequence[Mapping[str, Any]]) -> list[int]:
    """The places of the triplets that hit. Each takes the free relation that it overlaps most."""
    classes, predicates = scene.source.vocabulary
    free = {row: (classes[s], classes[o], predicates[p]) for row, (s, o, p) in enumerate(scene.triplets)}
    places = []
    for place, triplet in enumerate(triplets):
        names = (*(triplet[role]["name"] for role in _ROLES), triplet["predicate"])
        boxes = np.array([triplet[role]["box"] for role in _ROLES])
        overlaps = {
            row: inclusive_iou(scene.boxes[scene.relations[row, :2]], boxes).diagonal().min()
            for row in free
            if free[row] == names
        }
        if max(overlaps.values(), default=0) >= IOU_THRESHOLD:
            del free[max(overlaps, key=overlaps.__getitem__)]
            places.append(place)
    return places


def main(_: list[str]) -> None:
    scenes = vrd.read(Path(ANNOTATIONS.value), Tally()).scenes
    records = json.loads(Path(PREDICTIONS.value).read_text(encoding="utf-8"))
    triplets = {record["file_name"]: record["triplets"] for record in records}
    places = np.array([place for scene in scenes for place in hit_places(scene, triplets[scene.name])])
    relations = sum(len(scene.relations) for scene in scenes)
    for k in (50, 100):
        print(f"R@{k}: {(places < k).sum() / relations:.4f} of {relations:,} relations")


if __name__ == "__main__":
    app.run(main)
