"""Writes the boxes of a scene graph data set as COCO files, on which the grounding task trains a detector.

python -m benchmarks.sgg_boxes --data=ROBOT --output=BOXES

Each split becomes a folder with an annotation file and copies of its images.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from pipeline.configs.sgg import get_config
from pipeline.core.task import Request
from pipeline.tasks.sgg.formats.coco import FILE_NAME
from pipeline.tasks.sgg.loading import load_data
from pipeline.tasks.sgg.scenes import Scene

DATA = flags.DEFINE_string("data", None, "A scene graph data folder with images.", required=True)
OUTPUT = flags.DEFINE_string("output", None, "A new folder.", required=True)


def write_split(folder: Path, scenes: Sequence[Scene], classes: Sequence[str]) -> None:
    paths = [scene.image for scene in scenes if scene.image]
    if len({path.name for path in paths}) < len(scenes):
        raise app.UsageError("Each scene needs an image, with a file name of its own.")
    folder.mkdir(parents=True)
    images, boxes = [], []
    for number, (scene, path) in enumerate(zip(scenes, paths, strict=True)):
        shutil.copyfile(path, folder / path.name)
        images.append({"id": number, "file_name": path.name, "width": scene.width, "height": scene.height})
        for (x1, y1, x2, y2), label in zip(scene.boxes.tolist(), scene.labels.tolist(), strict=True):
            boxes.append({"image_id": number, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    document = {
        "images": images,
        "annotations": [{"id": number, **box} for number, box in enumerate(boxes, start=1)],
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes) if label],
    }
    (folder / FILE_NAME).write_text(json.dumps(document), encoding="utf-8")


def main(_: list[str]) -> None:
    config = get_config("small")
    config.data.root = DATA.value
    data = load_data(config, Request())
    for split, scenes in data.splits.items():
        write_split(Path(OUTPUT.value, split), scenes, data.vocabulary.classes)


if __name__ == "__main__":
    app.run(main)
