import pytest

from tests.tasks.grounding.writers import write_coco, write_mdetr


@pytest.fixture
def coco(tmp_path):
    write_coco(tmp_path / "coco")
    return tmp_path / "coco"


@pytest.fixture
def mdetr(tmp_path):
    write_mdetr(tmp_path / "mdetr")
    return tmp_path / "mdetr"
