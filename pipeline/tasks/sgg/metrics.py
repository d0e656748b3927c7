"""Recall of relations, from totals whose size does not depend on the number of images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.task import Scores, Table
from pipeline.tasks.sgg.inference import Prediction, Ranking, joined, rank
from pipeline.tasks.sgg.scenes import Scene

KS = (20, 50, 100)
IOU_THRESHOLD = 0.5
_LISTS = {"": True, "ng-": False}  # Metric prefix -> whether a pair may have only one predicate.


@dataclass(frozen=True)
class RecallEvaluator:
    predicates: Sequence[str]
    """Names, the background first."""
    zero_shot: np.ndarray
    """bool [classes, classes, predicates]: the label triplets that count as unseen."""
    pair_accuracy: bool = True
    """Whether the predicted boxes are the true ones, in their order, so that A@K is defined."""
    skip_undetected: bool = False
    ks: Sequence[int] = KS

    def empty(self) -> dict[str, np.ndarray]:
        """The totals of no images. Totals add."""
        ks, predicates = len(self.ks), len(self.predicates)
        shapes: dict[str, tuple[int, ...]] = {"images": (), "zero_shot_images": (), "A": (ks,)}
        shapes |= {"predicate_images": (predicates,), "predicate_relations": (predicates,)}
        for prefix in _LISTS:
            shapes |= {f"{prefix}R": (ks,), f"{prefix}zR": (ks,), f"{prefix}mR": (ks, predicates)}
        return {name: np.zeros(shape) for name, shape in shapes.items()}

    def add(self, totals: dict[str, np.ndarray], scene: Scene, prediction: Prediction) -> None:
        """Adds one image to `totals`."""
        self.add_all(totals, [(scene, prediction)])

    def add_all(self, totals: dict[str, np.ndarray], images: Iterable[tuple[Scene, Prediction]]) -> None:
        """Adds a batch of images to `totals`, with arithmetic on the whole batch at once."""
        scored = [
            (scene, prediction)
            for scene, prediction in images
            if len(scene.relations) and (len(prediction.boxes) or not self.skip_undetected)
        ]
        if not scored:
            return
        scenes, graphs = zip(*scored, strict=True)
        truth, (graph, pair_images) = _Truth.of(scenes), joined(graphs)
        box_images = np.repeat(np.arange(len(graphs)), [len(one.boxes) for one in graphs])
        limit, ks, shape = max(self.ks), np.array(self.ks), self.zero_shot.shape
        unseen = self.zero_shot[(*truth.labels[truth.pairs].T, truth.predicates)]

        def hits(ranking: Ranking) -> np.ndarray:
            """bool [relations, ks]: whether one of the image's first k triplets hits the true relation."""
            return _first_hits(truth, graph, box_images, ranking, shape)[:, None] < ks

        def by_image(flags: np.ndarray) -> np.ndarray:
            return np.add.reduceat(flags, truth.first_relations, dtype=np.int64)

        def by_predicate(flags: np.ndarray) -> np.ndarray:
            counts = np.zeros((len(scenes), flags.shape[1], len(self.predicates)))
            rows, columns = flags.nonzero()
            np.add.at(counts, (truth.images[rows], columns, truth.predicates[rows]), 1)
            return counts

        relations, unseen_relations = by_predicate(np.ones((len(unseen), 1))), by_image(unseen[:, None])
        totals["images"] += len(scenes)
        totals["zero_shot_images"] += np.count_nonzero(unseen_relations)
        totals["predicate_images"] += (relations > 0).sum((0, 1))
        totals["predicate_relations"] += relations.sum((0, 1))
        for prefix, constrained in _LISTS.items():
            hit = hits(rank(graph, limit, constrained=constrained, images=pair_images))
            recalls = {
                "R": by_image(hit) / relations.sum(2),
                "mR": by_predicate(hit) / np.maximum(relations, 1),
                "zR": by_image(hit & unseen[:, None]) / np.maximum(unseen_relations, 1),
            }
            for name, values in recalls.items():
                totals[prefix + name] += values.cumsum(0)[-1]  # Unlike `sum`, it adds in the images' order.
        if self.pair_accuracy:
            kept = np.isin(graph.pairs @ (len(graph.boxes), 1), truth.pairs @ (len(graph.boxes), 1))
            related = graph._replace(pairs=graph.pairs[kept], probabilities=graph.probabilities[kept])
            totals["A"] += hits(rank(related, limit, images=pair_images[kept])).sum(0)

    def summarize(self, totals: Mapping[str, Any]) -> Scores:
        relations = totals["predicate_relations"]
        by_predicate = {
            prefix: totals[f"{prefix}mR"] / totals["predicate_images"].clip(1) for prefix in _LISTS
        }
        values = {}
        for prefix in _LISTS:
            values[f"{prefix}R"] = _ratio(totals[f"{prefix}R"], totals["images"])
            values[f"{prefix}mR"] = by_predicate[prefix][:, 1:].mean(1) * (1 if totals["images"] else np.nan)
            values[f"{prefix}zR"] = _ratio(totals[f"{prefix}zR"], totals["zero_shot_images"])
        values["F1"] = 2 * values["R"] * values["mR"] / np.maximum(values["R"] + values["mR"], 1e-30)
        if self.pair_accuracy:
            values["A"] = _ratio(totals["A"], relations.sum())
        names = [name for name in ("R", "mR", "F1", "ng-R", "ng-mR", "zR", "ng-zR", "A") if name in values]
        metrics = {f"{name}@{k}": float(values[name][i]) for name in names for i, k in enumerate(self.ks)}
        rows = [
            [self.predicates[label], int(relations[label]), *by_predicate[""][:, label].tolist()]
            for label in np.argsort(-relations[1:], kind="stable") + 1
        ]
        table = Table("Recall by predicate", ["predicate", "relations", *(f"R@{k}" for k in self.ks)], rows)
        return Scores({"F1": float(values["F1"].mean()), **metrics}, [table])


class _Truth(NamedTuple):
    """The annotations of several images, end to end."""

    boxes: np.ndarray
    labels: np.ndarray
    pairs: np.ndarray
    """[relations, 2]: indices into the boxes."""
    predicates: np.ndarray
    images: np.ndarray
    """[relations]"""
    first_relations: np.ndarray
    """[images]"""

    @classmethod
    def of(cls, scenes: Sequence[Scene]) -> "_Truth":
        parts = [(scene.boxes, scene.labels, scene.relations) for scene in scenes]
        boxes, labels, relations = map(np.concatenate, zip(*parts, strict=True))
        counts = np.array([(len(scene.boxes), len(scene.relations)) for scene in scenes])
        first_boxes, first_relations = (counts.cumsum(0) - counts).T
        images = np.arange(len(scenes)).repeat(counts[:, 1])
        pairs = relations[:, :2] + first_boxes[images, None]
        return cls(boxes, labels, pairs, relations[:, 2], images, first_relations)


def _first_hits(
    truth: _Truth, graph: Prediction, box_images: np.ndarray, ranking: Ranking, shape: Sequence[int]
) -> np.ndarray:
    """[relations]: the place of the first triplet that hits each true relation, or infinity.

    `shape` is (classes, classes, predicates). Boxes are compared only where the image and the labels agree.
    """

    def keys(images: np.ndarray, labels: np.ndarray, predicates: np.ndarray) -> np.ndarray:
        return ((images * shape[0] + labels[:, 0]) * shape[1] + labels[:, 1]) * shape[2] + predicates

    relations, triplets = _equal_pairs(
        keys(truth.images, truth.labels[truth.pairs], truth.predicates),
        keys(box_images[ranking.pairs[:, 0]], graph.labels[ranking.pairs], ranking.predicates),
    )
    overlaps = _iou(truth.boxes[truth.pairs[relations]], graph.boxes[ranking.pairs[triplets]])
    hit = (overlaps >= IOU_THRESHOLD).all(1)
    places = np.full(len(truth.pairs), np.inf)
    np.minimum.at(places, relations[hit], ranking.places[triplets[hit]].astype(np.float64))
    return places


def _equal_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All (i, j) with first[i] == second[j], as two arrays."""
    order = second.argsort()
    starts, stops = second.searchsorted(first, "left", order), second.searchsorted(first, "right", order)
    i = np.arange(len(first)).repeat(stops - starts)
    return i, order[starts[i] + np.arange(len(i)) - i.searchsorted(i)]


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of boxes [..., 4] with inclusive corners, each with its counterpart."""
    first, second = first.astype(np.float64), second.astype(np.float64)

    def area(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        sides = np.maximum(stop - start + 1, 0)
        return sides[..., 0] * sides[..., 1]

    shared = area(np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:])
    return shared / (area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - shared)


def _ratio(total: np.ndarray, count: float) -> np.ndarray:
    return total / count if count else np.full(len(total), np.nan)
