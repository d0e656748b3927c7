"""Readers, splits, and what bad data gets."""

import json
import shutil

import pytest
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.tasks.grounding.loading import digest
from tests.tasks.grounding.harness import build, examples_of, load, named_boxes, noted
from tests.tasks.grounding.writers import (
    SCENES,
    WRITERS,
    coco_document,
    edit_json,
    write_coco,
    write_images,
    write_voc,
)

TRAIN = "train/_annotations.coco.json"


def change_box(path, **changes):
    edit_json(path, lambda document: document["annotations"][0].update(changes))


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_format_is_detected_and_read_however_it_is_saved(tmp_path, name, encoding):
    root = tmp_path / "données [1]"
    WRITERS[name](root)
    clean = load(root)
    assert f" as {name.split()[0]}" in clean.notes[0]
    assert named_boxes(clean) == SCENES
    for path in [path for path in root.rglob("*") if path.is_file()]:
        if path.suffix != ".png":
            path.write_bytes(("\n" + path.read_text()).replace("\n", "  \r\n\r\n").encode(encoding))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5")
        path.rename(path.with_suffix(path.suffix.upper()))
    assert digest(load(root)) == digest(clean)


def test_roboflows_parent_is_left_out_unless_it_is_used(coco):
    assert [name for _, name in load(coco).categories] == ["cat", "traffic_light"]
    change_box(coco / TRAIN, category_id=0)
    assert [name for _, name in load(coco).categories] == ["things", "cat", "traffic_light"]


def test_odinws_cleaned_file_wins_and_classes_are_matched_by_name(coco):
    document = coco_document(SCENES["train"], ("traffic_light", "cat"))
    document["categories"][1]["name"] = "Traffic-Light"
    (coco / "train/annotations_without_background.json").write_text(json.dumps(document))
    data = load(coco)
    assert [name for _, name in data.categories] == ["Traffic-Light", "cat"]
    assert data.splits["val"][0].labels.tolist() == [1, 0]


def test_splits_may_be_named_and_differ_in_format(coco):
    WRITERS["odvg captions"](coco)
    shutil.rmtree(coco / "images")
    data = load(coco, data__train="train.jsonl", data__val="val/_annotations.coco.json,val.jsonl")
    assert [bool(samples[0].caption) for samples in data.splits.values()] == [True, False, True]
    assert "odvg" in noted(load(coco), "also holds")


def test_a_carved_split_keeps_the_copies_of_a_photograph_together(tmp_path):
    boxes = SCENES["val"]["d.png"]
    write_coco(tmp_path, {"train": {f"{n}_jpg.rf.{copy}.png": boxes for n in range(5) for copy in "ab"}})
    data = load(tmp_path)
    assert len(data.splits["val"]) == 2
    assert len({sample.name[0] for sample in data.splits["val"]}) == 1
    assert list(load(tmp_path, data__val="none").splits) == ["train"]


def test_voc_files_beside_their_images_that_were_renamed(tmp_path):
    write_voc(tmp_path / "voc")
    flat = tmp_path / "flat"
    flat.mkdir()
    for old, new in ("ab", "ba"):
        shutil.copy(tmp_path / f"voc/Annotations/{old}.xml", flat / f"{new}.xml")
        shutil.copy(tmp_path / f"voc/JPEGImages/{old}.png", flat / f"{new}.png")
    assert named_boxes(load(flat, data__val="none"))["train"]["a.png"] == SCENES["train"]["b.png"]


def test_voc_parts_are_no_boxes_and_text_has_to_be_unicode(tmp_path):
    write_voc(tmp_path)
    path = tmp_path / "Annotations/b.xml"
    replace_in(path, "<object>", "<object><part><name>bulb</name><bndbox><xmin>1</xmin></bndbox></part>")
    replace_in(path, "<difficult>0", "<difficult>1")
    text = path.read_text().replace("utf-8", "ISO-8859-1").replace("traffic_light", "café")
    path.write_bytes(text.encode("latin-1"))
    with pytest.raises(InputError, match=r"b\.xml, line 5: .* Save the file as UTF-8"):
        load(tmp_path)
    path.write_bytes(text.encode())
    data = load(tmp_path)
    assert named_boxes(data)["train"]["b.png"] == [("café", [10, 10, 40, 38])]
    assert noted(data, "difficult").endswith(": 1")


def test_odvg_phrases_without_spans_are_found_or_added(tmp_path):
    write_images(tmp_path, ["a.png"])
    boxes = [[0, 0, 9, 9], [9, 9, 20, 20]]
    regions = [{"bbox": boxes, "phrase": "cat"}, {"bbox": [1, 1, 30, 30], "phrase": "a lamp"}]
    record = {"filename": "a.png", "grounding": {"caption": "Cattle and a Cat", "regions": regions}}
    (tmp_path / "train.jsonl").write_text(json.dumps(record))
    data = load(tmp_path, data__val="none")
    [sample] = data.splits["train"]
    assert sample.caption == "Cattle and a Cat. a lamp"
    assert [sample.phrases[label] for label in sample.labels] == [((13, 16),), ((13, 16),), ((18, 24),)]
    assert noted(data, "added to its end")


@pytest.mark.parametrize(
    ("bbox", "note", "kept"),
    [
        ([4, 6, 0, 10], "dropped for having no area: 1 (e.g. a.png)", None),
        ([70, 6, 10, 10], "dropped for lying outside their image: 1", None),
        ([-9, 30, 20, 40], "clipped to their image: 1", [0, 30, 11, 48]),
        ([4, 6, 1, 1], "scored but not trained on: 1", [4, 6, 5, 7]),
        (["4", "6.0", 26, "34"], "train: 3 images, 4 boxes", [4, 6, 30, 40]),
    ],
)
def test_odd_boxes_are_mended_or_dropped_and_counted(coco, bbox, note, kept):
    change_box(coco / TRAIN, bbox=bbox)
    data = load(coco)
    assert noted(data, note)
    assert named_boxes(data)["train"]["a.png"] == [("cat", kept)] * bool(kept) + SCENES["train"]["a.png"][1:]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bbox": [4, 6, -3, 10]}, "negative width"),
        ({"bbox": [4, 6, float("nan"), 10]}, "finite number"),
        ({"category_id": 9}, "category_id 9 is not one of 1, 2"),
        ({"image_id": 9}, "image_id 9 is not among"),
        ({"iscrowd": 7}, "iscrowd should be 0 or 1"),
    ],
)
def test_a_bad_annotation_is_refused_with_its_place(coco, changes, message):
    change_box(coco / TRAIN, **changes)
    with pytest.raises(InputError, match=rf"coco\.json: annotations\[0\]: .*{message}"):
        load(coco)


@pytest.mark.parametrize("span", [[2, 30], [-3, 5], [5, 2]])
def test_a_span_outside_the_caption_is_refused(mdetr, span):
    change_box(mdetr / "mdetr_train.json", tokens_positive=[span])
    with pytest.raises(InputError, match=r"train\.json: annotations\[0\]: the span .* outside the caption"):
        load(mdetr)


@pytest.mark.parametrize(
    ("text", "message"), [("", " is empty"), ('{"filename" "regions"', ", line 1, column 13: not")]
)
def test_a_bad_odvg_file_is_refused(tmp_path, text, message):
    WRITERS["odvg"](tmp_path)
    (tmp_path / "val.jsonl").write_text(text)
    with pytest.raises(InputError, match=rf"val\.jsonl{message}"):
        load(tmp_path)


def test_lvis_names_its_images_by_address(coco):
    edit_json(
        coco / TRAIN,
        lambda d: d["images"][0].update(coco_url=f"http://host/train/{d['images'][0].pop('file_name')}"),
    )
    assert named_boxes(load(coco)) == SCENES


def test_a_box_with_no_span_is_counted(mdetr):
    change_box(mdetr / "mdetr_train.json", tokens_positive=[[-1, -1]])
    assert noted(load(mdetr), "no phrase in their caption: 1")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<annotation>", '<!DOCTYPE a [<!ENTITY e "cat">]><annotation>', "declares XML entities"),
        ("</annotation>", "", "line 7: not valid XML"),
        ("<xmax>40</xmax>", "", "object 1: <bndbox/xmax> is missing"),
        ("<xmax>40", "<xmax>4", "object 1: the box has a negative width"),
        ("<width>64", "<width>32", "EXIF orientation"),
    ],
)
def test_a_bad_voc_file_is_refused(tmp_path, old, new, message):
    write_voc(tmp_path)
    replace_in(tmp_path / "Annotations/b.xml", old, new)
    with pytest.raises(InputError, match=rf"b\.xml.*{message}"):
        load(tmp_path)


def test_missing_and_corrupt_images_are_refused_by_name(coco):
    path = coco / "train/b.png"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"b\.png cannot be read as an image"):
        examples_of(build(coco), "train")
    path.write_text("not an image")
    with pytest.raises(InputError, match=r"b\.png cannot be read as an image"):
        load(coco)
    path.unlink()
    with pytest.raises(InputError, match=r"1 of 4 examples are not under .*: b\.png"):
        load(coco)


def test_boxes_follow_a_resized_or_turned_image(coco):
    write_images(coco / "train", ["b.png"], size=(128, 96))
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (48, 64)).save(coco / "train/a.png", exif=exif)
    boxes = named_boxes(load(coco))["train"]
    assert (boxes["a.png"], boxes["b.png"]) == (
        SCENES["train"]["a.png"],
        [("traffic_light", [20, 20, 80, 76])],
    )


def test_other_data_without_a_class_list_is_asked_for_the_trained_classes(coco, tmp_path):
    write_voc(tmp_path / "voc", {"val": {"b.png": SCENES["train"]["b.png"]}})
    data = load(coco, Request("eval", build(coco).assets, tmp_path / "voc", "all"))
    [sample] = data.splits["all"]
    assert (sample.classes, sample.labels.tolist()) == ((0, 1), [1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__format": "voc"}, "holds no box annotations"),
        ({"data__format": "kitti"}, "must be one of"),
        ({"data__images": "nowhere"}, "config.data.images"),
        ({"data__min_zoom": 2.0}, "at most config.data.max_zoom"),
        ({"data__max_tokens": 4}, "'traffic light' takes 5 tokens"),
        ({"data__class_prompts": '{"cta": "kitten"}'}, "Did you mean cat"),
        ({"model__hidden_dim": 40}, "multiple of 16"),
        ({"model__backbone": "test_vit"}, "cannot feed the feature pyramid"),
    ],
)
def test_a_wrong_setting_is_named(coco, changes, message):
    with pytest.raises(InputError, match=message):
        build(coco, **changes)


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("folder", "name", "counts"),
    [
        ("bccd_voc", "auto", [(205, 2805), (87, 1138)]),
        ("blood_roboflow", "auto", [(210, 4947), (20, 470)]),
        ("coco_mini", "auto", [(6, 23), (10, 22)]),
        ("coco_mini", "mdetr", [(14, 24), (27, 83)]),
        ("coco_mini", "odvg", [(14, 24), (27, 83)]),
    ],
)
def test_real_data(shared, folder, name, counts):
    data = load(shared / "data/grounding" / folder, data__format=name)
    assert [(len(part), sum(len(s.boxes) for s in part)) for part in data.splits.values()] == counts
