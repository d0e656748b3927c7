import pytest

from tests.damage import assert_damage_is_handled
from tests.tasks.grounding.harness import tiny_config
from tests.tasks.grounding.writers import WRITERS


@pytest.mark.parametrize("name", WRITERS)
def test_any_damage_gives_a_result_or_our_own_error(tmp_path, name):
    WRITERS[name](tmp_path)
    assert_damage_is_handled(tiny_config(tmp_path), tmp_path)
