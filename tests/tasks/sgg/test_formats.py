import json
import shutil

import h5py
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.tasks.sgg.formats import psg, vg150
from pipeline.tasks.sgg.loading import digest
from tests.tasks.sgg.harness import build, load
from tests.tasks.sgg.writers import CLASSES, PREDICATES, WRITERS, Graph, edit, random_graphs, write_images

COCO = "train/_annotations.coco.json"


def graphs_of(scenes):
    return sorted(
        Graph(s.id, s.boxes.tolist(), (s.labels - 1).tolist(), (s.relations - [0, 0, 1]).tolist())
        for s in scenes
    )


def with_strings(value):
    if isinstance(value, dict):
        return {key: with_strings(item) for key, item in value.items()}
    return list(map(with_strings, value)) if isinstance(value, list) else str(value)


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(seed=st.integers(0, 10_000), count=st.integers(1, 6))
def test_every_format_gives_back_the_graphs(tmp_path_factory, name, seed, count):
    root = tmp_path_factory.mktemp(name)
    splits = {"train": random_graphs(count, seed), "test": random_graphs(2, seed + 1, first_id=50)}
    WRITERS[name](root, splits)
    data = load(root, data__val="none")
    assert f"as {name}" in data.notes[0]
    assert [names[1:] for names in data.vocabulary] == [CLASSES, PREDICATES]
    assert {split: graphs_of(scenes) for split, scenes in data.splits.items()} == splits
    assert any("geometry and labels alone" in note for note in data.notes)


@pytest.mark.parametrize("name", WRITERS)
def test_files_as_people_save_them_give_the_same_data(tmp_path, splits, name):
    clean, messy = tmp_path / "clean", tmp_path / "mes données [1]"
    WRITERS[name](clean, splits)
    write_images(clean / "images", splits["train"] + splits["test"])
    shutil.copytree(clean, messy)
    for path in [path for path in messy.rglob("*") if path.is_file()]:
        if path.suffix == ".json":
            text = json.dumps(with_strings(json.loads(path.read_bytes())), indent=1, ensure_ascii=False)
            path.write_bytes(f"\n{text}\n".replace("\n", " \r\n").encode("utf-16"))
        elif path.suffix == ".txt":
            path.write_bytes(path.read_text().replace("\n", ".JPG \r\n\r\n").encode("utf-8-sig"))
        path.rename(path.with_suffix(path.suffix.upper()))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    (messy / ".DS_Store").write_bytes(b"\0")
    assert load(messy).uses_images
    assert digest(load(messy)) == digest(load(clean))


@pytest.mark.parametrize(
    ("name", "file", "keys", "value", "message"),
    [
        (
            "coco",
            COCO,
            ["annotations", 2, "bbox"],
            [1, 2, 3],
            r"annotations\[2\]: bbox should be a list of 4",
        ),
        ("coco", COCO, ["annotations", 2, "bbox", 2], -5, r"annotations\[2\]: the box has a negative width"),
        ("coco", COCO, ["annotations", 2, "bbox", 0], "NaN", r"annotations\[2\]: .* finite number"),
        (
            "coco",
            COCO,
            ["annotations", 0, "category_id"],
            4,
            r"annotations\[0\]: the class id 4 is not one of",
        ),
        ("coco", COCO, ["annotations", 1, "id"], 0, r"annotations\[1\]: the annotation id 0 is used twice"),
        ("coco", COCO, ["annotations", 0, "image_id"], 77, "image_id 77 is not among the images"),
        (
            "coco",
            COCO,
            ["rel_annotations", 0, "object_id"],
            10,
            "object_id 10 is not the id of an annotation",
        ),
        ("coco", COCO, ["images", 1], None, r"images\[1\]: the record should be a JSON object"),
        ("coco", COCO, ["images", 1, "width"], -1, r"images\[1\]: the size is -1 x 128"),
        ("psg", "psg.json", ["data", 3, "relations", 0, 1], 9, r"data\[3\]: relations\[0\]: the object is 9"),
        ("psg", "psg.json", ["data", 3, "relations", 0, 2], -1, "the predicate id -1 is not one of"),
        (
            "vrd",
            "annotations_test.json",
            ["100.jpg", 1, "subject"],
            {},
            "100.jpg, relation 1: subject: 'bbox'",
        ),
        ("sgdet_annotate", "annotations/2.json", ["labels"], [1], r"labels \(one for each box\)"),
        ("sgdet_annotate", "labels.json", ["cup"], 2, "the class id 2 is given to both"),
        (
            "vg150",
            "image_data.json",
            [0, "image_id"],
            5000,
            "lists 14 usable images, but the HDF5 file has 13",
        ),
    ],
)
def test_a_bad_record_is_named(tmp_path, splits, name, file, keys, value, message):
    def change(document):
        for key in keys[:-1]:
            document = document[key]
        document[keys[-1]] = value

    WRITERS[name](tmp_path, splits)
    edit(tmp_path / file, change)
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("relationships", 12, "row 0 .*a box of another image"),
        ("labels", 9, r"labels\[0\]: the class id 9"),
        ("img_to_last_box", 999, "row 0 .*give 0..999"),
    ],
)
def test_a_bad_row_of_the_hdf5_file_is_named(tmp_path, splits, key, value, message):
    WRITERS["vg150"](tmp_path, splits)
    with h5py.File(tmp_path / "VG-SGG.h5", "r+") as file:
        file[key][0] = value
    with pytest.raises(InputError, match=f"VG-SGG.h5: {message}"):
        load(tmp_path)


@pytest.mark.parametrize(("name", "module"), [("vg150", vg150), ("psg", psg)])
def test_validation_is_the_first_images_that_have_relations(tmp_path, splits, monkeypatch, name, module):
    monkeypatch.setattr(module, "VALIDATION_IMAGES", 3)
    splits["train"][1].relations.clear()
    WRITERS[name](tmp_path, splits)
    data = load(tmp_path)
    assert [scene.id for scene in data.splits["val"]] == [0, 2, 3]
    assert [scene.id for scene in data.splits["train"]] == [4, 5, 6, 7, 8, 9]
    assert any(note.startswith("Images without relations") and note.endswith(": 1") for note in data.notes)


def test_split_rel_overrides_vg150s_split(tmp_path, splits):
    WRITERS["vg150"](tmp_path, splits)
    with h5py.File(tmp_path / "VG-SGG.h5", "r+") as file:
        file["split_rel"] = [2] + [0] * 10 + [1, 1]
    data = load(tmp_path)
    assert [[scene.id for scene in data.splits[split]] for split in ("val", "test")] == [[101, 102], [0]]


@pytest.mark.parametrize(("name", "kept"), [("psg", 0), ("vg150", 1)])
def test_only_psg_scores_a_repeated_relation_once(tmp_path, splits, name, kept):
    relations = splits["test"][0].relations
    distinct = len(relations)
    relations.append(relations[0])
    WRITERS[name](tmp_path, splits)
    assert len(load(tmp_path).splits["test"][0].relations) == distinct + kept


def test_an_unknown_folder_gets_the_list_of_layouts(tmp_path):
    with pytest.raises(InputError, match=r"(?s)holds no scene graph annotations.*VG-SGG\.h5.*objects\.json"):
        load(tmp_path)


@pytest.mark.realdata
def test_vrd_has_the_published_counts(shared):
    task = build(shared / "data/sgg/vrd")
    test = task.splits["test"].scenes
    assert (len(test), sum(len(s.boxes) for s in test), sum(len(s.relations) for s in test)) == (
        1000,
        6735,
        7638,
    )
    assert (len(task.assets["classes"]), len(task.assets["predicates"])) == (101, 71)


@pytest.mark.realdata
def test_robot_has_the_published_counts(shared):
    data = load(shared / "data/sgg/robot", Request("check"))
    counts = {
        name: (len(scenes), sum(len(s.boxes) for s in scenes), sum(len(s.relations) for s in scenes))
        for name, scenes in data.splits.items()
    }
    assert counts == {"train": (480, 4480, 4803), "val": (120, 1232, 1559)}
    assert data.uses_images
