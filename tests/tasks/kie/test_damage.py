import pytest

from tests.damage import assert_damage_is_handled
from tests.tasks.kie.harness import as_sroie, tiny_config


@pytest.mark.parametrize("layout", ["pick", "sroie"])
def test_any_files_give_a_result_or_our_own_error(root, tmp_path, layout):
    root = root if layout == "pick" else as_sroie(root, tmp_path / "raw")
    assert_damage_is_handled(tiny_config(root, compile="off"), root)
