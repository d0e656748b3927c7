import shutil

import pytest

from pipeline.tasks.planning.demo import write_drives
from tests.tasks.planning.harness import tiny_config


@pytest.fixture(scope="session")
def demo_root(tmp_path_factory):
    """Four training drives of 25 frames, and one each for val and test. Tests must not change them."""
    root = tmp_path_factory.mktemp("drives")
    write_drives(tiny_config("").data, root)
    return root


@pytest.fixture
def root(demo_root, tmp_path):
    """A copy to change."""
    return shutil.copytree(demo_root, tmp_path / "trajets [é]")
