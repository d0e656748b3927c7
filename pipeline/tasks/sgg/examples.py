"""What the model is shown of a scene: which boxes, and which pairs of them."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch.utils.data import Dataset

from pipeline.data.boxes import candidate_pairs, inclusive_iou
from pipeline.tasks.sgg.features import FeatureStore, ImageInput
from pipeline.tasks.sgg.scenes import Detections, Scene

PAIRS_PER_RELATION = 4
_SIDES = {"left": "right", "right": "left"}


@dataclass(frozen=True)
class Sampling:
    pairs_per_image: int = 256
    positive_fraction: float = 0.25
    match_iou: float = 0.3
    overlap_only: bool = False
    """Whether, among detections, only boxes that overlap can be related."""
    box_jitter: float = 0.0
    """In training, the standard deviation of each box side's shift, as a share of the box's size."""
    mirrored_predicates: np.ndarray | None = None
    """If given, half of the training visits are mirrored; see `mirror_table`."""


@dataclass(frozen=True, eq=False)
class Example:
    scene: Scene
    split: str
    objects: Detections
    pairs: np.ndarray
    """[pairs, 2]: subject and object, as indices into the objects."""
    predicates: np.ndarray | None = None
    """[pairs]: the targets, 0 for an unrelated pair. Only in training, like `related`."""
    related: np.ndarray | None = None
    """bool [pairs]: whether the two are related in either direction."""
    image: ImageInput | None = None
    reverse_predicates: np.ndarray | None = None
    """[pairs]: the target of each pair's reverse, whether or not that was sampled."""
    mirrored: bool = False
    """Whether the boxes are those of the image's mirror image."""


class SceneDataset(Dataset[Example]):
    """Pairs are sampled in the split "train", from NumPy's global generator; other splits give them all."""

    def __init__(
        self, scenes: Sequence[Scene], split: str, sampling: Sampling, features: FeatureStore | None = None
    ) -> None:
        self.scenes, self.split, self.sampling, self.features = scenes, split, sampling, features

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Example:
        scene = self.scenes[index]
        if self.split == "train":
            example = training_example(scene, self.sampling)
        else:
            objects = scene.detections or true_objects(scene)
            example = Example(
                scene, self.split, objects, np.argwhere(_candidates(scene, objects, self.sampling))
            )
        if self.features is not None and scene.image is not None:
            example = replace(example, image=self.features.request(scene.image))
        return example


def true_objects(scene: Scene) -> Detections:
    return Detections(scene.boxes, scene.labels, np.ones(len(scene.labels), np.float32))


def training_objects(scene: Scene) -> Detections:
    """The true boxes, followed by the detections if there are any."""
    truth = true_objects(scene)
    if scene.detections is None:
        return truth
    return Detections(*map(np.concatenate, zip(truth, scene.detections, strict=True)))


def training_size(scene: Scene, sampling: Sampling) -> tuple[int, int]:
    """The number of objects in the scene's training examples, and the most pairs."""
    objects = training_objects(scene)
    pairs = int(_candidates(scene, objects, sampling).sum())
    if sampling.overlap_only and scene.detections is not None:
        pairs += PAIRS_PER_RELATION * len(scene.relations)
    return len(objects.boxes), min(pairs, sampling.pairs_per_image)


def training_example(scene: Scene, sampling: Sampling) -> Example:
    """One visit to the scene. Pairs are handled as cells of the table of subjects by objects."""
    objects = training_objects(scene)
    count = len(objects.boxes)
    if scene.detections is None:
        triplets, related = [row for row in scene.relations.tolist() if row[0] != row[1]], None
    else:
        positives, related = _match_relations(scene, objects, sampling.match_iou)
        triplets = positives.tolist()

    # After a shuffle, the first of a pair's predicates is a random one of them.
    np.random.shuffle(triplets)
    targets = np.zeros((count, count), np.int64)
    for subject, other, predicate in reversed(triplets):
        targets[subject, other] = predicate
    if related is None:
        related = targets > 0
    chosen = _sample(targets, max(1, int(sampling.pairs_per_image * sampling.positive_fraction)))
    unrelated = _candidates(scene, objects, sampling) & ~related
    cells = np.concatenate([chosen, _sample(unrelated, sampling.pairs_per_image - len(chosen))])

    pairs, predicates = np.array(divmod(cells, count)).T, targets.take(cells)
    reverse, is_mirrored = targets.T.take(cells), False
    boxes = _jitter(objects.boxes, sampling.box_jitter)
    if sampling.mirrored_predicates is not None and np.random.rand() < 0.5:
        mirrored = sampling.mirrored_predicates[predicates]
        if -1 not in mirrored.tolist():
            boxes[:, ::2] = scene.width - 1 - boxes[:, 2::-2]
            predicates, reverse = mirrored, sampling.mirrored_predicates[reverse].clip(0)
            is_mirrored = True
    objects = Detections(boxes, objects.labels, objects.scores)
    either = (related | related.T).take(cells)
    return Example(scene, "train", objects, pairs, predicates, either, None, reverse, is_mirrored)


def _sample(table: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the table's cells that are not zero, as flat indices."""
    cells = table.ravel().nonzero()[0]
    np.random.shuffle(cells)
    return cells[:count]


def mirror_table(predicates: Sequence[str]) -> np.ndarray:
    """Each predicate's index in a mirror, where "left" and "right" trade places; -1 if it has no twin."""
    words = [re.findall(r"[^\W_]+", name.casefold()) for name in predicates]
    twins = [[_SIDES.get(word, word) for word in name] for name in words]
    return np.array(
        [
            i if twin == words[i] else words.index(twin) if twin in words else -1
            for i, twin in enumerate(twins)
        ]
    )


def _jitter(boxes: np.ndarray, deviation: float) -> np.ndarray:
    shares = np.random.normal(0, deviation, boxes.shape)
    shares = np.minimum(np.maximum(shares, -0.45), 0.45)  # Sides must not cross.
    sides = boxes[:, 2:] - boxes[:, :2]
    return (boxes + shares * np.concatenate([sides, sides], 1)).astype(np.float32)


def _candidates(scene: Scene, objects: Detections, sampling: Sampling) -> np.ndarray:
    if sampling.overlap_only and scene.detections is not None:
        return candidate_pairs(objects.boxes, overlap_only=True)
    return _all_pairs(len(objects.boxes))


@functools.lru_cache(maxsize=256)
def _all_pairs(count: int) -> np.ndarray:
    pairs = ~np.eye(count, dtype=bool)
    pairs.flags.writeable = False
    return pairs


def _match_relations(scene: Scene, objects: Detections, match_iou: float) -> tuple[np.ndarray, np.ndarray]:
    """A few [subject, object, predicate] for each true relation, and bool [n, n]: all that fit one."""
    iou = inclusive_iou(scene.boxes, objects.boxes)
    fit = np.where((iou > match_iou) & (scene.labels[:, None] == objects.labels), iou, 0)
    related = np.zeros((len(objects.boxes),) * 2, bool)
    positives = [np.zeros((0, 3), np.int64)]
    for subject, target, predicate in scene.relations[scene.relations[:, 0] != scene.relations[:, 1]]:
        weights = np.outer(fit[subject], fit[target])
        np.fill_diagonal(weights, 0)
        related |= weights > 0
        pairs = np.argwhere(weights)
        if len(pairs) > PAIRS_PER_RELATION:
            shares = weights[weights > 0] / weights.sum()
            pairs = pairs[np.random.choice(len(pairs), PAIRS_PER_RELATION, replace=False, p=shares)]
        positives.append(np.column_stack([pairs, np.full(len(pairs), predicate)]))
    return np.concatenate(positives), related
