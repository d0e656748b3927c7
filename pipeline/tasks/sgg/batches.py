"""Examples packed into batches.

The objects of all images lie end to end, and so do the pairs, so only the totals are padded:

    images      bool [images]       False for padding
    objects     Packing             where each object's row belongs
    boxes       [objects, 4]        x1, y1, x2, y2 in pixels
    sizes       [objects, 2]        width and height of the object's image
    labels      [objects]           true, or the detector's
    scores      [objects]
    pairs       Packing
    ends        [pairs, 2]          rows of the subject and of the object
    predicates  [pairs]             training only; 0 for an unrelated pair
    reverse     [pairs]             training only; the predicate of the pair with its roles traded
    related     bool [pairs]        training only; in either direction
    pictures    [ImageInput]        with images, until they are encoded
    mirrored    bool [objects]      likewise; whether the box is mirrored, which its picture is not
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.padding import Buckets, packed_buckets
from pipeline.nn.packing import pack
from pipeline.tasks.sgg.examples import Example, Sampling, training_size
from pipeline.tasks.sgg.features import FeatureStore
from pipeline.tasks.sgg.pooling import unordered
from pipeline.tasks.sgg.scenes import Scene

Batch = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """The shapes of training batches. Only the totals vary, along a short ladder."""

    images: int
    objects_per_image: int
    pairs_per_image: int
    totals: Buckets
    """Of (objects, pairs)."""


def plan_layout(scenes: Sequence[Scene], sampling: Sampling, batch_size: int, buckets: int) -> Layout:
    sizes = np.array([training_size(scene, sampling) for scene in scenes])
    most_objects, most_pairs = sizes.max(0).tolist()
    return Layout(batch_size, most_objects, most_pairs, packed_buckets(sizes, batch_size, buckets))


def collate(examples: list[Example], layout: Layout | None = None) -> Batch:
    """Training examples are padded to `layout`, if there is one."""
    training = examples[0].predicates is not None
    object_counts = [len(example.objects.boxes) for example in examples]
    pair_counts = [len(example.pairs) for example in examples]
    if training and layout is not None:
        images = max(layout.images, len(examples))
        object_rows, pair_rows = layout.totals.fit(sum(object_counts), sum(pair_counts))
        objects = pack(object_counts, rows=object_rows, examples=images, slots=layout.objects_per_image)
        pairs = pack(pair_counts, rows=pair_rows, examples=images, slots=layout.pairs_per_image)
    else:
        objects, pairs = pack(object_counts), pack(pair_counts)

    def joined(arrays: Sequence[Any], real: Tensor) -> Tensor:
        padded = np.zeros((len(real), *arrays[0].shape[1:]), arrays[0].dtype)
        np.concatenate(arrays, out=padded[: sum(map(len, arrays))])
        return torch.from_numpy(padded)

    sizes = np.array([(example.scene.width, example.scene.height) for example in examples], np.float32)
    first_rows = np.repeat(np.cumsum([0, *object_counts[:-1]]), pair_counts)[:, None]
    batch: Batch = {
        "images": torch.arange(len(objects.filled)) < len(examples),
        "objects": objects,
        "boxes": joined([example.objects.boxes for example in examples], objects.real),
        "sizes": joined([sizes.repeat(object_counts, axis=0)], objects.real),
        "labels": joined([example.objects.labels for example in examples], objects.real),
        "scores": joined([example.objects.scores for example in examples], objects.real),
        "pairs": pairs,
        "ends": joined([np.concatenate([example.pairs for example in examples]) + first_rows], pairs.real),
    }
    if training:
        batch["predicates"] = joined([example.predicates for example in examples], pairs.real)
        batch["reverse"] = joined([example.reverse_predicates for example in examples], pairs.real)
        batch["related"] = joined([example.related for example in examples], pairs.real)
    if examples[0].image is not None:
        batch["pictures"] = [example.image for example in examples]
        mirrored = np.repeat([example.mirrored for example in examples], object_counts)
        batch["mirrored"] = joined([mirrored], objects.real)
    return batch


def encode(features: FeatureStore, model: Any, batch: Batch) -> Batch:
    """Adds what the frozen backbone sees.

    Training gets `box_rois` [objects, r, r, channels] and `union_rois` [pairs, r, r, channels]. Evaluation,
    with thousands of pairs an image, gets each image's feature `maps`, which the model pools in pieces.
    """
    maps = features.maps(model.backbone, batch["pictures"])
    encoded = {key: value for key, value in batch.items() if key not in ("pictures", "mirrored")}
    if "predicates" not in batch:
        return encoded | {"maps": maps}
    pooler = model.appearance.pooler
    # The cache holds no mirror images. A mirrored box is pooled where it came from, and its bins trade sides.
    boxes, mirrored = batch["boxes"].clone(), batch["mirrored"]
    boxes[mirrored, ::2] = (batch["sizes"][:, :1] - 1 - boxes[:, [2, 0]])[mirrored]
    atlas = pooler.atlas(maps, batch | {"boxes": boxes})
    ends, of_pair = unordered(batch["ends"].to(atlas.boxes.device), len(atlas.boxes))
    box_rois, union_rois = pooler.rois(atlas, ends)
    mirrored = mirrored.to(ends.device)
    for rois, rows in ((box_rois, mirrored), (union_rois, mirrored[ends[:, 0]])):
        rois[rows] = rois[rows].flip(2)
    return encoded | {"box_rois": box_rois, "union_rois": union_rois.index_select(0, of_pair)}
