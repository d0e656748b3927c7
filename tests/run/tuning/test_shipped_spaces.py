import pytest
import torch

import pipeline
from pipeline.run.config import config_files
from pipeline.run.tuning import checks
from pipeline.run.tuning.space import read_space
from pipeline.tasks.sgg.backbone import Backbone
from pipeline.tasks.sgg.demo import write_scenes
from tests.run.tuning.searches import table
from tests.tasks.sgg import harness

SGG_SPACES = "optimizer,width,pooler,squat"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, images=10)
    return folder


@pytest.mark.parametrize("preset", ["demo", "small", "full"])
@pytest.mark.parametrize("name", config_files.shipped_names())
def test_every_shipped_space_is_well_formed(name, preset):
    config = config_files.load_config(f"{name}:{preset}")
    checks.check_settings(config)
    for selected in list(config.tune.spaces):
        config.tune.space = selected
        space = read_space(config)
        checks.check_keys(config, space)
        assert space.keys


def test_the_full_preset_has_the_reference_widths_and_poolers():
    config = config_files.load_config("sgg:full")
    config.tune.space = "width, pooler"
    assert {each.key: each.values for each in read_space(config).dimensions} == {
        "model.mlp_dim": (512, 1024, 2048, 4096),
        "model.hidden_dim": (256, 512, 1024, 2048),
        "model.pooler_resolution": (5, 7, 9),
        "model.sampling_ratio": (0, 3),
    }


@pytest.mark.parametrize("name", ["width", "pooler", "squat"])
def test_the_scene_graph_model_reads_every_searched_key(root, name):
    def loss(**changes):
        task = harness.build(root, model__head="squat" if name == "squat" else "transformer", **changes)
        state = pipeline.init_state(task, pipeline.optim.sgd(0.1), seed=0)
        return pipeline.train_step(state, harness.batch_of(task, "train", range(2)))[1]["loss"]

    for each in read_space(harness.tiny_config(root, tune__space=name)).dimensions:
        if len(each.values) > 1:
            assert not torch.equal(*(loss(**{each.key: value}) for value in each.values[:2])), each.key


def test_a_search_of_all_scene_graph_spaces_computes_each_image_once(root, tmp_path, monkeypatch):
    config = harness.tiny_config(root, tune__space=SGG_SPACES, data__cache_dir=str(tmp_path / "cache"))
    config.tune.update(trials=3, epochs=1, epoch_examples=12)
    config.log.update(pictures=0, tensorboard=False)
    images, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, pixels: images.append(pixels) or forward(self, pixels)
    )
    best = pipeline.tune(config, tmp_path / "search")

    rows = table(tmp_path / "search")
    assert [(row["state"], row["model.head"]) for row in rows] == [
        ("complete", head) for head in ("transformer", "squat", "squat")
    ]
    assert (best["metric"], best["value"]) == ("F1", max(float(row["value"]) for row in rows))
    probe, *computed = (image.numpy().tobytes() for image in images)
    assert probe == computed[0]  # One pass shows which BatchNorm layers can be folded.
    assert len(computed) == len(set(computed)) >= 10
