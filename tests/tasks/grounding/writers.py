"""One small data set, written in each format."""

import json

from PIL import Image

SIZE = (64, 48)
CLASSES = ("cat", "traffic_light")
SCENES = {
    "train": {
        "a.png": [("cat", [4, 6, 30, 40]), ("traffic_light", [34, 2, 60, 22]), ("cat", [36, 24, 58, 46])],
        "b.png": [("traffic_light", [10, 10, 40, 38])],
        "c.png": [],
    },
    "val": {"d.png": [("cat", [8, 8, 36, 40]), ("traffic_light", [40, 4, 62, 30])]},
}
CAPTION = "A cat under the traffic light"
SPANS = {"cat": [2, 5], "traffic_light": [16, 29]}


def write_images(folder, names, size=SIZE):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 9 + sum(name.encode()) % 20).save(folder / name)


def coco_document(scenes, classes=CLASSES, captioned=False):
    """As Roboflow writes it: ids from 0, and an unused parent class."""
    categories = [{"id": 0, "name": "things", "supercategory": "none"}]
    categories += [{"id": i, "name": name, "supercategory": "things"} for i, name in enumerate(classes, 1)]
    images, annotations = [], []
    for image_id, (file_name, boxes) in enumerate(scenes.items()):
        images.append({"id": image_id, "file_name": file_name, "width": SIZE[0], "height": SIZE[1]})
        if captioned:
            images[-1]["caption"] = CAPTION
        for name, (x1, y1, x2, y2) in boxes:
            ids = {"id": len(annotations), "image_id": image_id, "category_id": classes.index(name) + 1}
            annotations.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0})
            if captioned:
                annotations[-1]["tokens_positive"] = [SPANS[name]]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(root, splits=SCENES, classes=CLASSES):
    for split, scenes in splits.items():
        write_images(root / split, scenes)
        (root / split / "_annotations.coco.json").write_text(
            json.dumps(coco_document(scenes, classes), indent=1)
        )


def write_mdetr(root, splits=SCENES):
    for split, scenes in splits.items():
        write_images(root / "images", scenes)
        (root / f"mdetr_{split}.json").write_text(json.dumps(coco_document(scenes, captioned=True), indent=1))


def write_odvg(root, splits=SCENES, captioned=False):
    for split, scenes in splits.items():
        write_images(root / "images", scenes)
        lines = []
        for file_name, boxes in scenes.items():
            record = {"filename": file_name, "width": SIZE[0], "height": SIZE[1]}
            if captioned:
                regions = [
                    {"bbox": box, "phrase": name, "tokens_positive": [SPANS[name]]} for name, box in boxes
                ]
                record["grounding"] = {"caption": CAPTION, "regions": regions}
            else:
                instances = [
                    {"bbox": box, "label": CLASSES.index(name), "category": name} for name, box in boxes
                ]
                record["detection"] = {"instances": instances}
            lines.append(json.dumps(record) + "\n")
        (root / f"{split}.jsonl").write_text("".join(lines))
    (root / "label_map.json").write_text(json.dumps(dict(enumerate(CLASSES))))


def write_voc(root, splits=SCENES):
    for folder in ("Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for split, scenes in splits.items():
        write_images(root / "JPEGImages", scenes)
        (root / f"ImageSets/Main/{split}.txt").write_text("".join(f"{name[:-4]}\n" for name in scenes))
        for file_name, boxes in scenes.items():
            objects = "".join(
                f"<object><name>{name}</name><difficult>0</difficult><bndbox><xmin>{x1 + 1}</xmin>"
                f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
                for name, (x1, y1, x2, y2) in boxes
            )
            (root / f"Annotations/{file_name[:-4]}.xml").write_text(
                f'<?xml version="1.0" encoding="utf-8"?>\n<annotation>\n<filename>{file_name}</filename>\n'
                f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>\n{objects}</annotation>\n"
            )


def write_yolo(root, splits=SCENES):
    """As Ultralytics lays it out. An image without boxes has no label file."""
    for split, scenes in splits.items():
        write_images(root / "images" / split, scenes)
        (root / "labels" / split).mkdir(parents=True)
        for file_name, boxes in scenes.items():
            lines = [f"{CLASSES.index(name)} {yolo_numbers(box)}\n" for name, box in boxes]
            if lines:
                (root / "labels" / split / f"{file_name[:-4]}.txt").write_text("".join(lines))
    folders = "".join(f"{split}: images/{split}\n" for split in splits)
    names = "".join(f"  {class_id}: {name}\n" for class_id, name in enumerate(CLASSES))
    (root / "data.yaml").write_text(f"path: /content/datasets/pets\n{folders}test:\nnames:\n{names}")


def yolo_numbers(box):
    (x1, y1, x2, y2), (width, height) = box, SIZE
    shares = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    return " ".join(f"{share:.6f}" for share in shares)


def write_labelme(root, splits=SCENES):
    for split, scenes in splits.items():
        write_images(root / split, scenes)
        for file_name, boxes in scenes.items():
            # A rectangle's corners are in the order of the drag.
            shapes = [
                {"label": name, "points": [[x2, y1], [x1, y2]], "group_id": None, "shape_type": "rectangle"}
                for name, (x1, y1, x2, y2) in boxes
            ]
            record = {"version": "5.5.0", "shapes": shapes, "imagePath": file_name, "imageData": None}
            record |= {"imageWidth": SIZE[0], "imageHeight": SIZE[1]}
            (root / split / f"{file_name[:-4]}.json").write_text(json.dumps(record, indent=1))


def write_cvat(root, splits=SCENES):
    """A project's export, whose images name their subset."""
    images = []
    for split, scenes in splits.items():
        subset = {"val": "Validation"}.get(split, split.title())
        write_images(root / "images" / subset, scenes)
        for file_name, boxes in scenes.items():
            shapes = "".join(
                f'<box label="{name}" xtl="{x1}.00" ytl="{y1}.00" xbr="{x2}.00" ybr="{y2}.00"/>\n'
                for name, (x1, y1, x2, y2) in boxes
            )
            about = f'name="{file_name}" subset="{subset}" width="{SIZE[0]}" height="{SIZE[1]}"'
            images.append(f'<image id="{len(images)}" {about}>\n{shapes}</image>\n')
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in CLASSES)
    (root / "annotations.xml").write_text(
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        f"<meta><project><labels>{labels}</labels></project></meta>\n{''.join(images)}</annotations>\n"
    )


WRITERS = {
    "coco": write_coco,
    "mdetr": write_mdetr,
    "odvg": write_odvg,
    "odvg captions": lambda root, splits=SCENES: write_odvg(root, splits, captioned=True),
    "voc": write_voc,
    "yolo": write_yolo,
    "labelme": write_labelme,
    "cvat": write_cvat,
}


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
