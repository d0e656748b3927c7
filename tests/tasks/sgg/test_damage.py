import pytest

from pipeline.tasks.sgg.demo import write_scenes
from tests.damage import assert_damage_is_handled
from tests.tasks.sgg.harness import tiny_config
from tests.tasks.sgg.writers import WRITERS, random_graphs


@pytest.mark.parametrize("name", WRITERS)
def test_any_annotations_give_a_result_or_our_own_error(tmp_path, name):
    WRITERS[name](tmp_path, {"train": random_graphs(4), "test": random_graphs(1, seed=1, first_id=100)})
    assert_damage_is_handled(tiny_config(tmp_path, compile="off"), tmp_path)


def test_any_detections_or_image_give_a_result_or_our_own_error(tmp_path):
    write_scenes(tmp_path, images=2)
    detections = {"model__protocol": "sgdet", "data__detections": str(tmp_path / "detections.json")}
    assert_damage_is_handled(tiny_config(tmp_path, compile="off", **detections), tmp_path)
