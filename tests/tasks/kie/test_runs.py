"""The task on the real loop."""

import copy
import json
import shutil

import pytest
from PIL import Image

import pipeline
from pipeline.core.errors import InputError
from pipeline.run.modes.check import check
from pipeline.run.modes.evaluate import evaluate
from pipeline.run.modes.predict import predict
from pipeline.tasks.kie.demo import write_receipts
from tests.tasks.kie.harness import ENTITIES, as_sroie, tiny_config


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A short run's config, folder and results. Its training data is gone."""
    folder = tmp_path_factory.mktemp("run")
    write_receipts(folder / "data", documents=100)
    config = tiny_config(folder / "data", train__steps=150, train__eval_every_epochs=3.0, optim__lr=0.02)
    config.model.update(hidden_dim=24, lstm_dim=24, encoder_layers=0, graph_layers=1)
    config.predict.update(pick_text=True, pictures=1)
    results = pipeline.train(config, folder / "run")
    shutil.rmtree(folder / "data")
    return config, folder / "run", results


def test_it_learns_generated_receipts(run):
    _, _, results = run
    assert results["test"]["string_f1"] > 0.8
    assert results["test"]["overall-mEF"] > 0.8


def test_eval_and_predict_agree_and_need_only_the_run(run, demo_root, tmp_path):
    config, workdir, _ = run
    scores = evaluate(
        config, workdir, data=as_sroie(demo_root, tmp_path / "raw"), split="all", output=tmp_path
    )
    records = json.loads(predict(config, workdir, demo_root, output=tmp_path).read_text())
    assert len(records) == 12
    right = 0
    for record in records:
        name = record["id"].removesuffix(".tsv") + ".txt"
        keys = json.loads((demo_root / "entities" / name).read_text())
        right += sum(field["text"] == keys[entity] for entity, field in record["fields"].items() if field)
        lines = (tmp_path / "files" / name).read_text().splitlines()
        assert lines == [f"{span['entity']}\t{span['text']}" for span in record["spans"]]
    assert scores["all"]["string_recall"] == pytest.approx(right / 48)
    assert len(list((tmp_path / "pictures").iterdir())) == 1


def test_a_warm_start_carries_the_vocabulary_over_by_name(run, demo_root, tmp_path):
    config = copy.deepcopy(run[0])
    config.update(init_from=str(run[1]))
    config.data.root = str(demo_root)
    config.train.steps, config.optim.lr = 1, 1e-6
    assert pipeline.train(config, tmp_path)["test"]["overall-mEF"] > 0.6
    old, new = (json.loads((folder / "assets.json").read_text()) for folder in (run[1], tmp_path))
    assert new["words"] != old["words"][: len(new["words"])]


def test_two_documents_never_share_a_text_file(run, demo_root, tmp_path):
    config, workdir, _ = run
    for split in ("val", "test"):
        as_sroie(demo_root, tmp_path / split)
    with pytest.raises(InputError, match="would both be written to"):
        predict(config, workdir, tmp_path, output=tmp_path / "out")


@pytest.mark.parametrize("with_images", [True, False])
def test_check_draws_the_labels(root, tmp_path, with_images):
    if not with_images:
        shutil.rmtree(root / "images")
    check(tiny_config(root), tmp_path)
    with Image.open(tmp_path / "pictures" / "labels_val_0.png") as picture:
        colours = picture.crop((0, 0, 600, picture.height)).getcolors(10**6)
    assert sum(count > 500 and len(set(colour)) > 1 for count, colour in colours) >= len(ENTITIES)


@pytest.mark.realdata
def test_the_shared_pick_folder_trains_and_predicts(shared, tmp_path):
    folder = shared / "data/kie/pick"
    config = tiny_config(folder, train__steps=2, model__backbone="test_resnet", predict__min_confidence=0.0)
    assert pipeline.train(config, tmp_path / "run")["step"] == 2
    records = json.loads(predict(config, tmp_path / "run", folder / "predict").read_text())
    assert [record["id"] for record in records] == ["052.tsv", "059.tsv"]
    lines = (folder / "predict/boxes_and_transcripts/052.tsv").read_text().splitlines()
    boxes = [
        (field["text"], box) for field in records[0]["fields"].values() if field for box in field["boxes"]
    ]
    assert boxes
    for text, box in boxes:
        assert lines[box["index"]].split(",", 9)[9][slice(*box["characters"])].strip() in text


@pytest.mark.slow
@pytest.mark.realdata
@pytest.mark.parametrize(("name", "baseline"), [("sroie", 0.841), ("cord", 0.684), ("funsd", 0.686)])
def test_small_passes_the_baseline(shared, tmp_path, name, baseline):
    assert pipeline.train(tiny_config(shared / "data/kie" / name, "small"), tmp_path)["val"]["f1"] > baseline
