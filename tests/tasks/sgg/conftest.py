import pytest

from pipeline.tasks.sgg.demo import write_scenes
from tests.tasks.sgg.writers import random_graphs


@pytest.fixture
def splits():
    return {"train": random_graphs(10), "test": random_graphs(3, seed=1, first_id=100)}


@pytest.fixture(scope="session")
def demo_root(tmp_path_factory):
    """Ten training scenes with images and detections. Tests must not change them."""
    root = tmp_path_factory.mktemp("demo")
    write_scenes(root, images=10)
    return root
