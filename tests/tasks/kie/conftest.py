import shutil

import pytest

from pipeline.tasks.kie.demo import write_receipts


@pytest.fixture(scope="session")
def demo_root(tmp_path_factory):
    """Eight training receipts in PICK's layout, and two each for val and test. Tests must not change them."""
    root = tmp_path_factory.mktemp("demo")
    write_receipts(root, documents=8)
    return root


@pytest.fixture
def root(demo_root, tmp_path):
    """A copy to change."""
    return shutil.copytree(demo_root, tmp_path / "reçus [1]")
