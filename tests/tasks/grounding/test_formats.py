"""The formats of labelling tools, and the layouts that people keep their data in."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.images import read_image
from pipeline.tasks.grounding.loading import digest
from tests.tasks.grounding.harness import load, named_boxes, noted
from tests.tasks.grounding.writers import (
    SCENES,
    WRITERS,
    coco_document,
    edit_json,
    write_coco,
    write_cvat,
    write_images,
    write_labelme,
    write_voc,
    write_yolo,
)

BOXES = SCENES["val"]["d.png"]
TRAINED = {"classes": [[1, "cat"], [2, "traffic_light"]], "class_prompts": "", "overrides": {}}


def save_coco(path, scenes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(coco_document(scenes)))


def names(data):
    return {split: sorted(sample.image.name for sample in samples) for split, samples in data.splits.items()}


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", ["yolo", "labelme", "cvat"])
def test_a_tools_format_is_the_same_data_as_coco(coco, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert digest(load(tmp_path / name)) == digest(load(coco))


@pytest.mark.parametrize(
    "description",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat, traffic_light]",
        "path: .\ntrain: [train/images]\nval: val.txt\nnames: {1: traffic_light, 0: cat}",
        "train: C:\\sets\\train\\images\nval: /content/valid/images/\nnames:\n- cat\n- traffic_light",
    ],
)
def test_yolos_paths_may_be_roboflows_lists_or_another_machines(tmp_path, description):
    write_yolo(tmp_path)
    for split, folder in (("train", "train"), ("val", "valid")):
        (tmp_path / folder).mkdir()
        for kind in ("images", "labels"):
            (tmp_path / kind / split).rename(tmp_path / folder / kind)
    (tmp_path / "val.txt").write_text("./valid/images/d.png\n")
    (tmp_path / "data.yaml").write_text(description)
    assert named_boxes(load(tmp_path)) == SCENES


def test_roboflows_paths_stay_inside_the_export(tmp_path):
    write_yolo(tmp_path / "pets")
    write_images(tmp_path / "images/train", ["other.png"])
    replace_in(tmp_path / "pets/data.yaml", "images/train", "../images/train")
    assert named_boxes(load(tmp_path / "pets")) == SCENES


def test_yolos_polygons_keypoints_and_stray_files(tmp_path):
    write_yolo(tmp_path)
    replace_in(tmp_path / "data.yaml", "cat", "no")
    (tmp_path / "labels/val/d.txt").write_text("0 0.25 0.25 0.5 0.25 0.375 0.75")
    (tmp_path / "labels/val/gone.txt").touch()
    data = load(tmp_path)
    assert named_boxes(data)["val"] == {"d.png": [("no", [16, 12, 32, 36])]}
    assert noted(data, "Label files of no image in a split: 1 (e.g. gone.txt)")
    assert noted(data, "no label file, which train as background: 1 (e.g. c.png)")
    replace_in(tmp_path / "data.yaml", "names:", "kpt_shape: [1, 2]\nnames:")
    assert named_boxes(load(tmp_path))["val"] == {"d.png": [("no", [0, 6, 32, 18])]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/val/d.txt", "0 20 20 10 10", "line 1: the numbers should be shares"),
        ("labels/val/d.txt", "\n2 .5 .5 .1 .1", "line 2: the class is 2, but it should be from 0 to 1"),
        ("labels/val/d.txt", "0 .5 .5 .1 .1 .9", "line 1: there are 6 fields"),
        ("data.yaml", "train: images/train\nnc: 3\nnames: [a, b]", "nc is 3, but there are 2 names"),
        ("data.yaml", "train: pictures\nnames: [a, b]", "train: 'pictures' is not under"),
        ("data.yaml", "train: images/train\nnames: [a, b", "line 2: not valid YAML"),
    ],
)
def test_a_bad_yolo_file_is_named(tmp_path, name, text, message):
    write_yolo(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path)


def test_labelmes_shapes_become_the_boxes_around_them(tmp_path):
    write_labelme(tmp_path)
    shapes = [
        {"shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"shape_type": "polygon", "points": [[1, 2], [9, 2], [5, 8]], "group_id": 4},
        {"shape_type": "point", "points": [[5, 5]]},
        {"points": [[30, 30], [40, 30], [35, 44]], "group_id": 4},
    ]
    edit_json(tmp_path / "val/d.json", lambda d: d.update(shapes=[s | {"label": "cat"} for s in shapes]))
    data = load(tmp_path)
    assert named_boxes(data)["val"]["d.png"] == [("cat", [15, 15, 25, 25]), ("cat", [1, 2, 40, 44])]
    assert noted(data, "such as points and lines: 1")


def test_cvats_shapes_become_the_boxes_around_them(tmp_path):
    write_cvat(tmp_path, {"train": {"a.png": []}})
    shapes = (
        '<box label="cat" xtl="10" ytl="20" xbr="30" ybr="24" rotation="90">'
        '<attribute name="a">b</attribute></box>'
        '<polygon label="cat" points="1.0,2.0;9.0,2.0;5.0,8.0"/>'
        '<ellipse label="cat" cx="30" cy="20" rx="6" ry="3"/>'
        '<mask label="cat" rle="0, 20" left="40" top="30" width="5" height="4"/><tag label="cat"/></image>'
    )
    replace_in(tmp_path / "annotations.xml", "</image>", shapes)
    data = load(tmp_path, data__val="none")
    wanted = [[18, 12, 22, 32], [1, 2, 9, 8], [24, 17, 36, 23], [40, 30, 45, 34]]
    np.testing.assert_allclose(data.splits["train"][0].boxes, wanted, atol=1e-5)
    assert noted(data, "1 (e.g. tag in a.png)")
    replace_in(tmp_path / "annotations.xml", "<image ", '<track id="0"/><image ')
    with pytest.raises(InputError, match="CVAT for images"):
        load(tmp_path)


def test_a_tools_files_hide_no_image_from_prediction(tmp_path):
    write_labelme(tmp_path)
    write_images(tmp_path / "val", ["new.png"])
    assert names(load("", Request("predict", TRAINED, tmp_path / "val"))) == {"predict": ["d.png", "new.png"]}


def test_a_file_of_unknown_role_is_never_pooled_into_train(tmp_path):
    pictures = {f"{name}.png": BOXES for name in "abcdef"}
    write_images(tmp_path / "images", pictures)
    for name, part in {"all": "abcdef", "trainval": "abcd", "test": "ef"}.items():
        save_coco(tmp_path / f"annotations/{name}.json", {f"{one}.png": BOXES for one in part})
    data = load(tmp_path)
    assert sorted(names(data)["train"] + names(data)["val"]) + names(data)["test"] == list(pictures)
    assert noted(data, "no split uses: 1 (e.g. annotations/all.json)")

    (tmp_path / "annotations/trainval.json").rename(tmp_path / "annotations/batch.json")
    with pytest.raises(InputError, match=r"(?s)config\.data\.train.*all\.json, annotations/batch\.json"):
        load(tmp_path)
    (tmp_path / "annotations/batch.json").unlink()
    with pytest.raises(InputError, match=r"repeat names of another split: 1 \(e.g. all\.json"):
        load(tmp_path)
    both = load(tmp_path, data__train="annotations/all.json", data__val="none")
    assert noted(both, "Examples of test whose image is also trained on: 2")


def test_vocs_trainval_list_leaves_out_what_no_list_has(tmp_path):
    write_voc(tmp_path)
    (tmp_path / "ImageSets/Main/train.txt").unlink()
    (tmp_path / "ImageSets/Main/trainval.txt").write_text("d\nb\n")
    assert names(load(tmp_path)) == {"train": ["b.png"], "val": ["d.png"]}


def test_lists_may_lie_beside_the_data_and_tell_equal_names_by_folder(tmp_path):
    scenes = {"day/0.png": BOXES, "night/0.png": BOXES[:1]}
    for folder in ("day", "night"):
        write_images(tmp_path / "pets/images" / folder, ["0.png"])
    save_coco(tmp_path / "pets/annotations/boxes.json", scenes)
    (tmp_path / "pets_train.csv").write_text("file_name;note\nimages/day/0.png;sunny\n")
    (tmp_path / "pets_val.csv").write_text("night\\0\n")
    for root in (tmp_path / "pets", tmp_path):
        splits = load(root).splits
        assert [[sample.name for sample in samples] for samples in splits.values()] == [
            [name] for name in scenes
        ]
        for path in tmp_path.glob("pets_*"):
            path.rename(tmp_path / path.name.removeprefix("pets_"))


def test_splits_are_found_in_different_formats(tmp_path):
    write_coco(tmp_path, {"train": SCENES["train"]})
    write_labelme(tmp_path, {"val": SCENES["val"]})
    data = load(tmp_path)
    assert named_boxes(data) == SCENES
    assert " as coco and labelme" in data.notes[0]


def test_masks_are_not_the_images(tmp_path):
    write_voc(tmp_path)
    write_images(tmp_path / "SegmentationClass", ["a.png", "b.gif"], size=(32, 24))
    assert {sample.image.parent.name for sample in load(tmp_path).splits["train"]} == {"JPEGImages"}
    (tmp_path / "JPEGImages/b.png").unlink()
    with pytest.raises(InputError, match=r"are not under .*: b\.png"):
        load(tmp_path)


def test_equal_names_go_by_the_splits_folder_or_else_by_the_key(tmp_path):
    for split, shade in (("train", 255), ("val", 128)):
        save_coco(tmp_path / f"annotations/instances_{split}.json", {"0.png": BOXES})
        (tmp_path / "images" / split).mkdir(parents=True)
        Image.new("L", (64, 48), shade).save(tmp_path / "images" / split / "0.png")

    def shades(**changes):
        splits = load(tmp_path, **changes).splits
        return [read_image(samples[0].image).getpixel((0, 0))[0] for samples in splits.values()]

    assert shades() == [255, 128]
    (tmp_path / "images/train").rename(tmp_path / "images/day")
    (tmp_path / "images/val").rename(tmp_path / "images/dusk")
    with pytest.raises(InputError, match=r"could be any of .* config\.data\.images"):
        shades()
    assert shades(data__images="train=images/day,val=images/dusk") == [255, 128]


def test_a_repeated_category_is_one_class(coco):
    clean = digest(load(coco))
    edit_json(coco / "train/_annotations.coco.json", lambda d: d["categories"].extend(d["categories"][:]))
    assert digest(load(coco)) == clean


def test_the_empty_part_of_an_odvg_record_is_no_example(tmp_path):
    WRITERS["odvg"](tmp_path)
    clean = digest(load(tmp_path))
    replace_in(
        tmp_path / "train.jsonl", '"detection"', '"grounding": {"caption": "cat", "regions": []}, "detection"'
    )
    assert digest(load(tmp_path)) == clean


def test_a_picture_that_is_listed_twice_is_reported(tmp_path):
    write_coco(tmp_path, {"train": {"a.png": BOXES, "b.png": BOXES[:1]}, "val": SCENES["val"]})
    shutil.copy(tmp_path / "train/a.png", tmp_path / "train/b.png")
    assert noted(load(tmp_path), "of train that are listed before with different labels: 1 (e.g. b.png)")


@pytest.mark.parametrize(("name", "orientation"), [("coco", 6), ("coco", 3), ("yolo", 8)])
def test_boxes_drawn_before_exif_rotation_land_on_their_object(tmp_path, name, orientation):
    WRITERS[name](tmp_path)
    stored, exif = Image.new("L", (64, 48)), Image.Exif()
    stored.paste(255, tuple(BOXES[0][1]))
    exif[274] = orientation
    stored.save(next(tmp_path.rglob("d.png")), exif=exif)
    data = load(tmp_path, data__box_frame="stored")
    [sample] = data.splits["val"]
    upright = read_image(sample.image)
    assert (sample.size, tuple(sample.boxes[0])) == (upright.size, upright.getbbox())
    assert noted(data, "Images that EXIF turns")


def test_an_unknown_folder_gets_each_layout_with_its_file(tmp_path):
    with pytest.raises(
        InputError, match=r"(?s)_annotations\.coco\.json.*data\.yaml.*imagePath.*annotations\.xml"
    ):
        load(tmp_path)
