"""The task through the command line."""

import base64
import io
import json

import pytest
from PIL import Image

from pipeline import cli
from pipeline.configs.grounding import get_config
from pipeline.configs.sgg import get_config as sgg_config
from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.tasks.grounding import demo
from pipeline.tasks.sgg.demo import write_demo as write_sgg_demo
from tests.runs import flags
from tests.tasks.grounding.harness import build, load, noted
from tests.tasks.grounding.writers import write_images

pytestmark = pytest.mark.xdist_group("grounding runs")

SHAPES = [demo.Shape("red", "circle", 4, 6, 20), demo.Shape("blue", "circle", 38, 36, 20)]
SHAPES += [demo.Shape("green", "square", 6, 38, 18), demo.Shape("blue", "triangle", 36, 4, 22)]


def run(*arguments):
    assert cli.run(list(map(str, arguments))) == 0


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grounding")
    settings = {"data.cache_dir": folder / "cache", "log.tensorboard": False, "train.eval_every_epochs": 3}
    run("--config=grounding", f"--workdir={folder / 'run'}", *flags(settings))
    return folder / "run"


def predict(workdir, data, output, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    run("--mode=predict", f"--workdir={workdir}", f"--data={data}", f"--output={output}", *flags(settings))
    return read(output / "predictions.json")


def bbox(shape):
    return pytest.approx([shape.x, shape.y, shape.side, shape.side], abs=3)


def test_the_caption_moves_the_box(trained, tmp_path):
    demo.paint(SHAPES).resize((128, 128)).save(tmp_path / "7.png")
    for shape in SHAPES:
        phrase = f"{shape.colour} {shape.kind}"
        best = predict(trained, tmp_path / "7.png", tmp_path / "out", predict__caption=f"the {phrase}")[0]
        assert [value / 2 for value in best["bbox"]] == bbox(shape)
        assert (best["image_id"], best["file_name"], best["category_name"]) == (7, "7.png", phrase)
        assert best["tokens_positive"] == [[4, 4 + len(phrase)]]


def test_a_class_list_finds_its_classes_and_keeps_their_ids(trained, tmp_path):
    demo.paint(SHAPES).save(tmp_path / "scene.png")
    found = predict(
        trained, tmp_path / "scene.png", tmp_path / "out", predict__classes="Blue triangle, green square"
    )
    for name, shape in (("Blue triangle", SHAPES[3]), ("green square", SHAPES[2])):
        best = next(entry for entry in found if entry["category_name"] == name)
        assert (best["bbox"], best["category_id"]) == (bbox(shape), demo.CLASSES.index(name.lower()))
    assert len(list(tmp_path.glob("out/pictures/*scene.png"))) == 1


def test_the_order_of_the_class_list_hardly_matters(trained, tmp_path):
    data = demo.write_demo(get_config(), tmp_path / "data")
    lines = [json.loads(line) for line in (data / "test.jsonl").read_text().splitlines()]
    lines = [line for line in lines if "detection" in line]
    scores = []
    for order in (demo.CLASSES, demo.CLASSES[::-1], demo.CLASSES[1::2] + demo.CLASSES[::2]):
        for instance in (instance for line in lines for instance in line["detection"]["instances"]):
            instance["label"] = order.index(instance["category"])
        (data / "test.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (data / "label_map.json").write_text(json.dumps(dict(enumerate(order))))
        run(
            "--mode=eval",
            "--split=all",
            f"--workdir={trained}",
            f"--data={data}",
            f"--output={tmp_path / 'out'}",
        )
        scores.append(read(tmp_path / "out/results.json")["all"]["AP"])
    assert min(scores) > 0.7
    assert 0 < max(scores) - min(scores) < 0.03


def test_from_raw_images_to_scene_graphs(trained, tmp_path):
    config = sgg_config()
    config.data.demo_size = 10
    annotated = write_sgg_demo(config, tmp_path / "scenes")
    relations = f"--workdir={tmp_path / 'sgg'}"
    settings = {
        "data.root": annotated.parent,
        "data.images": "none",
        "train.steps": 2,
        "log.tensorboard": False,
    }
    run("--config=sgg", relations, *flags(settings))
    truth = read(annotated / "_annotations.coco.json")
    (annotated / "_annotations.coco.json").unlink()

    predict(
        trained,
        annotated,
        tmp_path / "boxes",
        predict__classes="circle,square,triangle",
        model__image_size=128,
    )
    detections = {"data.detections": tmp_path / "boxes/predictions.json", "data.min_score": 0.4}
    graphs = predict(tmp_path / "sgg", annotated, tmp_path / "graphs", **detections)

    assert [graph["file_name"] for graph in graphs] == [image["file_name"] for image in truth["images"]]
    assert all(graph["triplets"] for graph in graphs)
    names, hits = {entry["id"]: entry["name"] for entry in truth["categories"]}, []
    objects = {image["id"]: graph["objects"] for image, graph in zip(truth["images"], graphs, strict=True)}
    for annotation in truth["annotations"]:
        (x, y, width, height), name = annotation["bbox"], names[annotation["category_id"]]
        wanted = name, pytest.approx([x, y, x + width, y + height], abs=4)
        if name != "frame":
            hits.append(
                wanted in [(found["name"], found["box"]) for found in objects[annotation["image_id"]]]
            )
    assert sum(hits) > 0.6 * len(hits)


def test_check_writes_the_preview(mdetr, tmp_path):
    run("--mode=check", "--config=grounding", f"--config.data.root={mdetr}", f"--output={tmp_path / 'out'}")
    folder, rows = tmp_path / "out/preview", []
    with (folder / "train.tsv").open("rb") as table:
        for offset in reversed((folder / "train.lineidx").read_text().split()):
            table.seek(int(offset))
            rows.insert(0, table.readline().rstrip(b"\n").split(b"\t"))
    assert [(row[0], json.loads(row[1])["num_boxes"]) for row in rows] == [(b"0", 3), (b"1", 1), (b"2", 0)]
    assert [entry["class"] for entry in json.loads(rows[0][1])["objects"]] == ["cat", "traffic light", "cat"]
    assert Image.open(io.BytesIO(base64.b64decode(rows[0][2]))).size == (96, 64)
    assert len(list(folder.glob("*.png"))) == 3


def test_what_predict_asks_for(coco, mdetr, tmp_path):
    assets = build(coco).assets
    write_images(tmp_path / "photos", ["1.png", "2.png"])
    write_images(tmp_path / "photos/more", ["1.png"])
    (tmp_path / "photos/camera.xml").write_text("<settings/>")
    (tmp_path / "classes.txt").write_text("zebra\r\n\r\nTraffic light\r\n")
    bare = Request("predict", assets, tmp_path / "photos")
    data = load(coco, bare, predict__classes=str(tmp_path / "classes.txt"))
    assert data.categories == [(3, "zebra"), (2, "Traffic light")]
    assert [sample.id for sample in data.splits["predict"]] == ["1.png", 2, "more/1.png"]
    assert "zebra" in noted(
        build(coco, bare, predict__caption="zebra"), "Words that the text encoder was not"
    )
    write_images(coco / "train", ["new.png"])
    annotated = load(coco, Request("predict", assets, coco / "train"))
    assert noted(annotated, "left out, as the annotations lack them: 1 (e.g. new.png)")
    assert [sample.id for sample in annotated.splits["predict"]] == [0, 1, 2]
    with pytest.raises(InputError, match="both set"):
        load(coco, bare, predict__classes="cat", predict__caption="a cat")
    with pytest.raises(InputError, match=r"Set config\.predict\.classes or"):
        load(mdetr, Request("predict", build(mdetr).assets, tmp_path / "photos"))
