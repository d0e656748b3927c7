"""The layouts that people keep scene graphs and detections in."""

import json
import shutil

import pytest
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.data.images import read_image
from pipeline.tasks.sgg.loading import digest
from tests.damage import assert_damage_is_handled
from tests.tasks.sgg.harness import load, tiny_config
from tests.tasks.sgg.writers import (
    CLASSES,
    HEIGHT,
    PREDICATES,
    WIDTH,
    WRITERS,
    edit,
    save,
    write_coco,
    write_images,
    xywh,
)

COCO = "_annotations.coco.json"


def ids(data):
    return {name: sorted(scene.id for scene in scenes) for name, scenes in data.splits.items()}


def write_files(root, splits):
    """A COCO file for each name, under annotations/."""
    write_coco(root / "annotations", splits)
    for name in splits:
        (root / "annotations" / name / COCO).rename(root / "annotations" / f"{name}.json")


def write_yolo_predictions(folder, graphs, first=0):
    folder.mkdir(parents=True)
    for graph in graphs:
        lines = []
        for i, ((x, y, w, h), label) in enumerate(zip(map(xywh, graph.boxes), graph.labels, strict=True)):
            values = (
                label + first,
                (x + w / 2) / WIDTH,
                (y + h / 2) / HEIGHT,
                w / WIDTH,
                h / HEIGHT,
                0.9 - i / 10,
            )
            lines.append(" ".join(f"{value:g}" for value in values) + "\n")
        (folder / f"{graph.id}.txt").write_text("".join(lines))


def results_of(graphs, id_of):
    return [
        {"image_id": graph.id, "category_id": id_of(label), "bbox": xywh(box), "score": 0.9 - i / 10}
        for graph in graphs
        for i, (box, label) in enumerate(zip(graph.boxes, graph.labels, strict=True))
    ]


def sgdet(root, detections, meaning=""):
    return load(root, model__protocol="sgdet", data__detections=detections, data__detection_classes=meaning)


def test_a_file_of_unknown_role_is_never_pooled_into_train(tmp_path, splits):
    train, test = splits.values()
    write_files(tmp_path, {"annotations_all": train + test, "trainval": train, "test": test})
    found = ids(load(tmp_path))
    assert (sorted(found["train"] + found["val"]), found["test"]) == (list(range(10)), [100, 101, 102])


def test_splits_are_found_in_different_formats(tmp_path, splits):
    write_coco(tmp_path / "one", splits)
    WRITERS["vrd"](tmp_path / "two", {"train": splits["train"]})
    write_coco(tmp_path / "two", {"test": splits["test"]})
    data = load(tmp_path / "two")
    assert " as vrd and coco" in data.notes[0]
    assert ids(data) == ids(load(tmp_path / "one"))


def test_equal_names_go_by_the_splits_folder_and_overlaps_are_reported(tmp_path, splits):
    write_files(tmp_path, {"train": splits["test"], "val": splits["test"]})
    write_images(tmp_path / "images/train", splits["test"])
    shutil.copytree(tmp_path / "images/train", tmp_path / "images/val")
    Image.new("L", (WIDTH, HEIGHT)).save(tmp_path / "images/val/100.jpg")
    data = load(tmp_path)
    assert all(scene.image.parent.name == name for name in data.splits for scene in data.splits[name])
    assert "Images of val whose picture is also trained on: 2 (e.g. 101.jpg, 102.jpg)" in data.notes


def test_relations_may_be_in_a_file_apart(tmp_path, splits):
    write_files(tmp_path, splits)
    clean = digest(load(tmp_path))
    for name in splits:
        edit(tmp_path / f"annotations/{name}.json", lambda document: document.pop("rel_annotations"))
    with pytest.raises(InputError, match=r"no rel_annotations.*train\.json"):
        load(tmp_path)
    relations = {
        name: {graph.id: [[s, o, p + 1] for s, o, p in graph.relations] for graph in graphs}
        for name, graphs in splits.items()
    }
    save(tmp_path / "annotations/rel.json", relations | {"rel_categories": ["__background__", *PREDICATES]})
    assert digest(load(tmp_path)) == clean


def test_yolos_predictions_are_the_same_detections_as_coco_results(tmp_path, splits):
    graphs = splits["train"] + splits["test"]
    write_coco(tmp_path, splits)
    save(tmp_path / "found.json", results_of(graphs, lambda label: 5 * label))
    write_yolo_predictions(tmp_path / "runs/predict/labels", graphs)
    wanted = digest(sgdet(tmp_path, "found.json"))
    assert digest(sgdet(tmp_path, "runs/predict")) == wanted

    write_yolo_predictions(tmp_path / "other", graphs, first=1)
    with pytest.raises(InputError, match="look one above"):
        sgdet(tmp_path, "other")
    (tmp_path / "data.yaml").write_text(f"names: {json.dumps(['piano', *CLASSES])}")
    assert digest(sgdet(tmp_path, "other", "data.yaml")) == wanted


def test_yolos_predictions_need_the_images_size(tmp_path, splits):
    WRITERS["vrd"](tmp_path, splits)
    write_yolo_predictions(tmp_path / "labels", splits["test"])
    with pytest.raises(InputError, match=r"shares of the image's size.*config\.data\.images"):
        sgdet(tmp_path, "labels")


def test_any_yolo_prediction_gives_a_result_or_our_own_error(tmp_path, splits):
    write_coco(tmp_path / "data", {"train": splits["test"]})
    write_yolo_predictions(tmp_path / "labels", splits["test"])
    keys = {"model__protocol": "sgdet", "data__detections": str(tmp_path / "labels"), "compile": "off"}
    assert_damage_is_handled(tiny_config(tmp_path / "data", **keys), tmp_path / "labels")


def test_class_ids_from_zero_are_refused_until_the_key_says_so(tmp_path, splits):
    write_coco(tmp_path, splits)

    def number_from_one(document):
        for records, key in ((document["categories"], "id"), (document["annotations"], "category_id")):
            for record in records:
                record[key] = record[key] // 5 + 1

    for name in splits:
        edit(tmp_path / name / COCO, number_from_one)
    save(tmp_path / "found.json", results_of(splits["test"], lambda label: label))
    with pytest.raises(InputError, match=r"one below the annotations'.*detection_classes: from_zero"):
        sgdet(tmp_path, "found.json")
    for scene in sgdet(tmp_path, "found.json", "from_zero").splits["test"]:
        assert scene.detections.labels.tolist() == scene.labels.tolist()


def test_boxes_drawn_before_exif_rotation_land_on_their_object(tmp_path, splits):
    write_coco(tmp_path, splits)
    write_images(tmp_path / "images", splits["train"] + splits["test"][1:])
    stored, exif = Image.new("L", (WIDTH, HEIGHT)), Image.Exif()
    stored.paste(255, tuple(splits["test"][0].boxes[0]))
    exif[274] = 6
    stored.save(tmp_path / "images/100.png", exif=exif)
    with pytest.raises(InputError, match=r"config\.data\.box_frame=stored"):
        load(tmp_path)
    scene = load(tmp_path, data__box_frame="stored").splits["test"][0]
    assert scene.boxes[0].tolist() == pytest.approx(read_image(scene.image).getbbox(), abs=1)
