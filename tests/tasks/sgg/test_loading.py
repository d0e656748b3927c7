import json
import shutil

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.tasks.sgg.loading import digest
from tests.tasks.sgg.harness import build, load
from tests.tasks.sgg.writers import (
    CLASSES,
    HEIGHT,
    WIDTH,
    WRITERS,
    edit,
    random_graphs,
    save,
    write_coco,
    write_images,
    xywh,
)


def ids(data):
    return {name: sorted(scene.id for scene in scenes) for name, scenes in data.splits.items()}


def noted(data, start):
    [note] = [note for note in data.notes if note.startswith(start)]
    return note


def opened(root, mode, data, split="", **changes):
    """The data that a run trained on `root` reads in another mode."""
    assets = json.loads(json.dumps(build(root).assets))
    return load(root, Request(mode, assets, data, split), **changes)


def test_validation_is_carved_alike_for_every_seed_and_reported(tmp_path, splits):
    write_coco(tmp_path, splits)
    data = load(tmp_path, data__val_fraction=0.3)
    assert sorted(ids(data)["train"] + ids(data)["val"]) == list(range(10))
    assert noted(data, "Images carved").endswith(": 3")
    assert ids(load(tmp_path, data__val_fraction=0.3, seed=5)) == ids(data)


def test_named_splits_may_be_folders_files_or_lists(tmp_path, splits):
    write_coco(
        tmp_path, splits | {"night": random_graphs(2, first_id=200), "rain": random_graphs(2, first_id=300)}
    )
    (tmp_path / "few.txt").write_text("101.jpg\n")
    data = load(tmp_path, data__val="night,rain", data__test="few.txt")
    assert ids(data) == {
        "train": list(range(10)),
        "val/night": [200, 201],
        "val/rain": [300, 301],
        "test": [101],
    }
    assert ids(load(tmp_path, data__val="night\\_annotations.coco.json"))["val"] == [200, 201]


def test_a_listed_validation_split_is_not_trained_on(tmp_path, splits):
    WRITERS["sgdet_annotate"](tmp_path, splits)
    (tmp_path / "train.txt").unlink()
    (tmp_path / "val.txt").write_text("0\n1\n")
    assert ids(load(tmp_path)) == {"train": list(range(2, 10)), "val": [0, 1], "test": [100, 101, 102]}
    (tmp_path / "val.txt").write_text("0\n\n77\n")
    with pytest.raises(InputError, match=r"val\.txt, line 3: no annotated image is called '77'"):
        load(tmp_path)


def test_a_list_takes_its_images_out_of_a_training_file(tmp_path, splits):
    WRITERS["vrd"](tmp_path, splits)
    (tmp_path / "val.txt").write_text("0.jpg\n1.jpg\n")
    assert ids(load(tmp_path))["train"] == list(range(2, 10))


def test_the_digest_follows_content_not_place(tmp_path, splits):
    write_coco(tmp_path / "a", splits)
    write_coco(tmp_path / "b", splits)
    assert digest(load(tmp_path / "a")) == digest(load(tmp_path / "b"))
    splits["train"][0].boxes[0][0] += 1
    write_coco(tmp_path / "b", splits)
    assert digest(load(tmp_path / "a")) != digest(load(tmp_path / "b"))


def test_other_data_is_matched_by_name_without_the_training_data(tmp_path, splits):
    write_coco(tmp_path / "ours", splits)
    write_coco(tmp_path / "theirs", {"test": splits["test"]}, classes=["Café_Chair", "cup", "piano"])
    assets = build(tmp_path / "ours").assets
    shutil.rmtree(tmp_path / "ours")
    data = load(tmp_path / "ours", Request("eval", assets, tmp_path / "theirs", "all"))
    for scene, graph in zip(data.splits["all"], splits["test"], strict=True):
        assert scene.labels.tolist() == [[3, 1][label] for label in graph.labels if label != 2]
        kept = [
            [graph.boxes[s], graph.boxes[o]]
            for s, o, _ in graph.relations
            if 2 not in (graph.labels[s], graph.labels[o])
        ]
        assert scene.boxes[scene.relations[:, :2]].tolist() == kept
    assert "piano" in noted(data, "Boxes dropped")


def test_eval_gives_only_what_was_asked_for(tmp_path, splits):
    write_coco(tmp_path, splits)
    assert ids(opened(tmp_path, "eval", None, "val")) == {"val": ids(load(tmp_path))["val"]}
    assert len(opened(tmp_path, "eval", None, "all").splits["all"]) == 13
    assert len(opened(tmp_path, "eval", tmp_path / "test", "all").splits["all"]) == 3
    with pytest.raises(InputError, match=r"has no test split.*--split=all"):
        opened(tmp_path, "eval", tmp_path / "train", "test")


def test_missing_images_are_an_error_unless_images_are_switched_off(tmp_path, splits):
    write_coco(tmp_path, splits)
    write_images(tmp_path / "images", splits["train"][1:] + splits["test"])
    with pytest.raises(InputError, match=r"1 of 13 images are not under .*: 0\.jpg"):
        load(tmp_path)
    assert not load(tmp_path, data__images="none").uses_images


def test_boxes_follow_resized_images_but_not_turned_ones(tmp_path, splits):
    write_coco(tmp_path, splits)
    write_images(tmp_path / "images", splits["train"] + splits["test"], size=(WIDTH // 2, HEIGHT // 2))
    data = load(tmp_path)
    np.testing.assert_allclose(data.splits["test"][0].boxes * 2, splits["test"][0].boxes)
    assert ": 13" in noted(data, "Images of another size")
    write_images(tmp_path / "images", splits["test"], size=(HEIGHT, WIDTH))
    with pytest.raises(InputError, match=r"annotated as 256 x 128, but .* is 128 x 256"):
        load(tmp_path)


def test_boxes_outside_the_image_are_counted_and_too_many_refused(tmp_path, splits):
    splits["test"][0].boxes[0][2] = 999
    write_coco(tmp_path, splits)
    data = load(tmp_path)
    assert data.splits["test"][0].boxes[0, 2] == WIDTH - 1
    assert noted(data, "Boxes clipped").endswith("1 (e.g. 100.jpg)")
    with pytest.raises(InputError, match=r"config\.data\.max_boxes=2"):
        load(tmp_path, data__max_boxes=2, data__max_detections=2)


def perfect_detections(graphs, by_name=False):
    return [
        {"bbox": xywh(box), "score": 0.9 - 0.1 * i}
        | (
            {
                "image_id": 1,
                "category_id": 1,
                "file_name": f"D:\\x\\{g.id}.JPG",
                "category_name": CLASSES[label].upper(),
            }
            if by_name
            else {"image_id": g.id, "category_id": 5 * label}
        )
        for g in graphs
        for i, (box, label) in enumerate(zip(g.boxes, g.labels, strict=True))
    ]


def load_sgdet(root, detections, **changes):
    path = save(root / "found.json", detections)
    return load(root, model__protocol="sgdet", data__detections=str(path), **changes)


@pytest.mark.parametrize("by_name", [False, True])
def test_detections_are_matched_by_id_or_by_name(tmp_path, splits, by_name):
    write_coco(tmp_path, splits)
    data = load_sgdet(tmp_path, perfect_detections(splits["train"] + splits["test"], by_name)[::-1])
    for scene in data.splits["train"] + data.splits["test"]:
        assert scene.detections.boxes.tolist() == scene.boxes.tolist()
        assert scene.detections.labels.tolist() == scene.labels.tolist()


def test_dropped_detections_are_reported_and_classes_can_be_renamed(tmp_path, splits):
    write_coco(tmp_path, splits)
    box = {"image_id": 100, "bbox": [1, 1, 9, 9], "score": 0.5}
    found = [box | {"category_name": name} for name in ("mug", "dog", "dog", "cup", "cup")]
    found += [box | {"category_id": 0, "score": 1e-4}, box | {"category_id": 0, "image_id": 999}]
    data = load_sgdet(tmp_path, found, data__class_map="Mug:cup", data__max_detections=2)
    assert data.splits["test"][0].detections.labels.tolist() == [1, 1]
    assert noted(data, "Detections dropped for an unmatched").endswith(": 2 (e.g. dog (2))")
    for start in ("Detections below", "Detections beyond", "Detections on images"):
        assert ": 1" in noted(data, start)
    assert ": 12" in noted(data, "Images with no detection")


def test_image_ids_that_repeat_between_splits_need_a_file_for_each(tmp_path):
    splits = {"train": random_graphs(3), "val": random_graphs(3, seed=1)}
    write_coco(tmp_path, splits)
    with pytest.raises(InputError, match="the image 0 could be any of"):
        load_sgdet(tmp_path, perfect_detections(splits["train"]))
    for split, graphs in splits.items():
        save(tmp_path / f"found_{split}.json", perfect_detections(graphs))
    data = load(tmp_path, model__protocol="sgdet", data__detections="found_train.json,found_val.json")
    assert [scene.detections.boxes.tolist() for scene in data.splits["val"]] == [
        g.boxes for g in splits["val"]
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": 87}, "record 0: score is 87"),
        ({"bbox": None}, "record 0: bbox should be"),
        ({"image_id": 999}, "no record of .* is about an image"),
        ({"category_id": 3}, r"No detected class \(id 3"),
    ],
)
def test_useless_detections_are_refused(tmp_path, splits, change, message):
    write_coco(tmp_path, splits)
    with pytest.raises(InputError, match=message):
        load_sgdet(tmp_path, [perfect_detections(splits["test"])[0] | change])


def test_predict_takes_boxes_without_relations_or_images_with_detections(tmp_path, splits):
    write_coco(tmp_path / "data", splits)
    write_coco(tmp_path, {"boxes": splits["test"]})
    edit(
        tmp_path / "boxes/_annotations.coco.json",
        lambda d: [d.pop("rel_annotations"), d.pop("rel_categories")],
    )
    assert ids(opened(tmp_path / "data", "predict", tmp_path / "boxes")) == {"predict": [100, 101, 102]}

    write_images(tmp_path / "photos", splits["test"])
    with pytest.raises(InputError, match=r"--config.data.detections"):
        opened(tmp_path / "data", "predict", tmp_path / "photos")
    found = str(save(tmp_path / "found.json", perfect_detections(splits["test"])))
    for path, count in ((tmp_path / "photos", 3), (tmp_path / "photos/100.jpg", 1)):
        scenes = opened(tmp_path / "data", "predict", path, data__detections=found).splits["predict"]
        assert [scene.detections.boxes.tolist() for scene in scenes] == [
            g.boxes for g in splits["test"][:count]
        ]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.protocol", "sgdett"),
        ("model.head", "motifs"),
        ("model.heads", 3),
        ("model.rho", 1.5),
        ("model.dropout", float("nan")),
        ("model.levels", 9),
        ("model.backbone", "resnet1"),
        ("model.backbone_weights", "gone.pth"),
        ("model.detector", "ignored/in-predcls"),
        ("data.format", "yolo"),
        ("data.root", "nowhere"),
        ("data.images", "nowhere"),
        ("data.zero_shot", "nowhere"),
        ("data.pairs_per_image", 0),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(demo_root, key, value):
    with pytest.raises(InputError, match=f"config.{key}"):
        build(demo_root, **{key: value})
