"""Random scene graphs, and writers that save them in each format."""

import json
from itertools import accumulate
from typing import NamedTuple

import h5py
import numpy as np
from PIL import Image

CLASSES = ["cup", "table", "café chair"]
PREDICATES = ["on", "next to", "under"]
WIDTH, HEIGHT = 256, 128  # A quarter of 1024, so that every format holds whole-pixel boxes exactly.


class Graph(NamedTuple):
    id: int
    boxes: list
    labels: list
    """From 0, like the predicates."""
    relations: list


def random_graphs(count, seed=0, first_id=0):
    """Every box is in a relation, in order of first mention, as VRD's format needs."""
    rng = np.random.default_rng(seed)
    graphs = []
    for image_id in range(first_id, first_id + count):
        n = int(rng.integers(2, 6))
        corners = np.column_stack([rng.permutation(190)[:n], rng.integers(0, 60, n)])
        boxes = np.hstack([corners, corners + rng.integers(4, 60, (n, 2))]).tolist()
        relations = [[i, i + 1, int(rng.integers(3))] for i in range(n - 1)] + [
            [n - 1, 0, int(rng.integers(3))]
        ]
        graphs.append(Graph(image_id, boxes, rng.integers(0, 3, n).tolist(), relations))
    return graphs


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
    return path


def edit(path, change):
    document = json.loads(path.read_text(encoding="utf-8"))
    change(document)
    save(path, document)


def write_images(folder, graphs, size=(WIDTH, HEIGHT)):
    folder.mkdir(parents=True, exist_ok=True)
    for graph in graphs:
        pixels = np.random.default_rng(graph.id).integers(0, 255, (4, 8, 3), np.uint8)
        Image.fromarray(pixels).resize(size).save(folder / f"{graph.id}.jpg")


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def centred_1024(box):
    x1, y1, x2, y2 = (4 * value for value in box)
    return [(x1 + x2) // 2, (y1 + y2) // 2, x2 - x1, y2 - y1]


def by_name(names):
    return {name: label for label, name in enumerate(names, start=1)}


def write_coco(root, splits, classes=CLASSES):
    """Its ids start at 0 and have gaps."""
    for split, graphs in splits.items():
        images = [{"id": g.id, "file_name": f"{g.id}.jpg", "width": WIDTH, "height": HEIGHT} for g in graphs]
        boxes = [
            {"id": 10 * g.id + i, "image_id": g.id, "category_id": 5 * label, "bbox": xywh(box)}
            for g in graphs
            for i, (box, label) in enumerate(zip(g.boxes, g.labels, strict=True))
        ]
        relations = [
            {"image_id": g.id, "subject_id": 10 * g.id + s, "object_id": 10 * g.id + o, "predicate_id": 2 * p}
            for g in graphs
            for s, o, p in g.relations
        ]
        document = {"images": images, "annotations": boxes, "rel_annotations": relations}
        document["categories"] = [{"id": 5 * i, "name": name} for i, name in enumerate(classes)][::-1]
        document["rel_categories"] = [{"id": 2 * i, "name": name} for i, name in enumerate(PREDICATES)]
        save(root / split / "_annotations.coco.json", document)


def write_psg(root, splits):
    data = [
        {
            "image_id": str(g.id),
            "file_name": f"images/{g.id}.jpg",
            "width": WIDTH,
            "height": HEIGHT,
            "annotations": [{"bbox": b, "category_id": c} for b, c in zip(g.boxes, g.labels, strict=True)],
            "relations": g.relations,
        }
        for graphs in splits.values()
        for g in graphs
    ]
    names = {"thing_classes": CLASSES[:2], "stuff_classes": CLASSES[2:], "predicate_classes": PREDICATES}
    save(
        root / "psg.json",
        {"data": data, **names, "test_image_ids": [str(g.id) for g in splits.get("test", [])]},
    )


def write_vrd(root, splits):
    def end(graph, index):
        x1, y1, x2, y2 = graph.boxes[index]
        return {"category": graph.labels[index], "bbox": [y1, y2, x1, x2]}

    save(root / "objects.json", CLASSES)
    save(root / "predicates.json", PREDICATES)
    for split, graphs in splits.items():
        document = {
            f"{g.id}.jpg": [
                {"subject": end(g, s), "object": end(g, o), "predicate": p} for s, o, p in g.relations
            ]
            for g in graphs
        }
        save(root / f"annotations_{split}.json", document)


def write_sgdet_annotate(root, splits):
    save(root / "labels.json", by_name(CLASSES))
    save(root / "relationships.json", by_name(PREDICATES))
    for split, graphs in splits.items():
        (root / f"{split}.txt").write_text("\n".join(str(g.id) for g in graphs))
        for g in graphs:
            record = {"image-name": f"C:\\pictures\\{g.id}.jpg", "width": WIDTH, "height": HEIGHT}
            record |= {"boxes_1024": list(map(centred_1024, g.boxes)), "labels": [c + 1 for c in g.labels]}
            record |= {
                "relationships": [r[:2] for r in g.relations],
                "predicates": [r[2] + 1 for r in g.relations],
            }
            save(root / "annotations" / f"{g.id}.json", record)


def write_vg150(root, splits):
    """Its image list also holds one of the corrupt images, which has no row."""
    graphs = [g for members in splits.values() for g in members]
    images = [{"image_id": i, "width": WIDTH, "height": HEIGHT} for i in (1592, *(g.id for g in graphs))]
    save(root / "image_data.json", images)
    save(
        root / "VG-SGG-dicts.json",
        {"label_to_idx": by_name(CLASSES), "predicate_to_idx": by_name(PREDICATES)},
    )
    with h5py.File(root / "VG-SGG.h5", "w") as file:
        file["split"] = [2 * (split == "test") for split, members in splits.items() for _ in members]
        for kind, counts in (
            ("box", [len(g.boxes) for g in graphs]),
            ("rel", [len(g.relations) for g in graphs]),
        ):
            ends = list(accumulate(counts))
            file[f"img_to_first_{kind}"] = [end - n if n else -1 for end, n in zip(ends, counts, strict=True)]
            file[f"img_to_last_{kind}"] = [end - 1 if n else -1 for end, n in zip(ends, counts, strict=True)]
        file["labels"] = [[label + 1] for g in graphs for label in g.labels]
        file["boxes_1024"] = np.array([centred_1024(box) for g in graphs for box in g.boxes], np.int32)
        rows = [
            (first, r)
            for first, g in zip(file["img_to_first_box"][()], graphs, strict=True)
            for r in g.relations
        ]
        file["relationships"] = [[first + s, first + o] for first, (s, o, _) in rows]
        file["predicates"] = [[p + 1] for _, (_, _, p) in rows]


WRITERS = {
    "coco": write_coco,
    "psg": write_psg,
    "vrd": write_vrd,
    "sgdet_annotate": write_sgdet_annotate,
    "vg150": write_vg150,
}
