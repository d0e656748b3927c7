"""Recall of relations, from totals whose size does not depend on the number of images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.task import Scores, Table
from pipeline.data.boxes import inclusive_iou
from pipeline.tasks.sgg.inference import Prediction, Ranking, rank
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
        if not len(scene.relations) or (self.skip_undetected and not len(prediction.boxes)):
            return
        # fits[t, p]: the predicted box p can stand for the true box t.
        fits = inclusive_iou(scene.boxes, prediction.boxes) >= IOU_THRESHOLD
        fits &= scene.labels[:, None] == prediction.labels
        of_predicate = scene.relations[:, 2, None] == np.arange(len(self.predicates))
        relations = of_predicate.sum(0)
        unseen = self.zero_shot[tuple(scene.triplets.T)]
        totals["images"] += 1
        totals["zero_shot_images"] += unseen.any()
        totals["predicate_images"] += relations > 0
        totals["predicate_relations"] += relations
        for prefix, constrained in _LISTS.items():
            hits = self._hits(scene, fits, rank(prediction, max(self.ks), constrained=constrained))
            totals[f"{prefix}R"] += hits.mean(1)
            totals[f"{prefix}mR"] += hits @ of_predicate / relations.clip(1)
            totals[f"{prefix}zR"] += hits[:, unseen].sum(1) / max(1, unseen.sum())
        if self.pair_accuracy:
            ranking = rank(_related_pairs_only(prediction, scene), max(self.ks))
            totals["A"] += self._hits(scene, fits, ranking).sum(1)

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

    def _hits(self, scene: Scene, fits: np.ndarray, ranking: Ranking) -> np.ndarray:
        """[ks, relations]: 1.0 where one of the first k triplets hits the true relation."""
        subjects, objects, predicates = scene.relations.T
        hit = fits[subjects][:, ranking.pairs[:, 0]] & fits[objects][:, ranking.pairs[:, 1]]
        hit &= predicates[:, None] == ranking.predicates
        return np.array([hit[:, :k].any(1) for k in self.ks], np.float64)


def _related_pairs_only(prediction: Prediction, scene: Scene) -> Prediction:
    related = np.zeros((len(scene.boxes),) * 2, bool)
    related[scene.relations[:, 0], scene.relations[:, 1]] = True
    kept = related[prediction.pairs[:, 0], prediction.pairs[:, 1]]
    return prediction._replace(pairs=prediction.pairs[kept], probabilities=prediction.probabilities[kept])


def _ratio(total: np.ndarray, count: float) -> np.ndarray:
    return total / count if count else np.full(len(total), np.nan)
