import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

from pipeline.data.cache import FeatureCache, cache_folder, stage_key


def features():
    values = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    return {"map": values.half().T, "none": torch.zeros(0, 4), "label": torch.tensor(3)}


def never():
    raise AssertionError("the entry should have been cached")


def assert_features(actual):
    torch.testing.assert_close(actual, features(), rtol=0, atol=0)


def test_another_process_gets_the_same_bits_without_computing(tmp_path):
    assert_features(FeatureCache(tmp_path, "stage", 1).fetch("key", features))
    assert_features(FeatureCache(tmp_path, "stage", 1).fetch("key", never))
    assert "key" not in FeatureCache(tmp_path, "other", 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-1] + bytes([b[-1] ^ 1]),
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b"\xff" * len(b),
    ],
    ids=["bit", "cut", "empty", "garbage"],
)
def test_a_damaged_entry_is_computed_again_and_repaired(tmp_path, caplog, damage):
    cache = FeatureCache(tmp_path, "stage", 1)
    cache.fetch("key", features)
    [path] = tmp_path.rglob("*.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    assert_features(cache.fetch("key", features))
    assert "damaged" in caplog.text
    assert_features(cache.fetch("key", never))


def test_past_the_budget_it_computes_and_says_so_once(tmp_path, caplog):
    cache = FeatureCache(tmp_path, "stage", budget_gb=2000e-9)
    for key in range(10):
        assert_features(cache.fetch(f"key{key}", features))
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) <= 2000
    assert caplog.text.count("config.data.cache_gb") == 1


def entry_bytes(tmp_path):
    FeatureCache(tmp_path / "measured", "stage", 1).fetch("key", features)
    [path] = (tmp_path / "measured").rglob("*.safetensors")
    return path.stat().st_size


@pytest.fixture
def opened(tmp_path):
    """(stage, the budget in entries) -> a cache."""
    size = entry_bytes(tmp_path)
    return lambda stage, entries: FeatureCache(tmp_path, stage, (entries + 0.5) * size / 1e9)


def visit(cache, keys):
    """The keys that had to be computed."""
    computed = ""
    for key in keys:
        computed += "" if key in cache else key
        assert_features(cache.fetch(key, features))
    return computed


def left(folder, stage, keys, hours):
    """Entries that an ended run last used some hours ago, in the order of their keys."""
    visit(FeatureCache(folder, stage, 1), keys)
    for place, key in enumerate(keys):
        then = time.time() - 3600 * hours + place
        os.utime(folder / "features" / stage / key / f"{key}.safetensors", (then, then))


def held(folder, stage):
    return "".join(sorted(path.stem for path in (folder / "features" / stage).rglob("*.safetensors")))


def test_a_full_cache_evicts_the_least_recently_used_of_other_stages(tmp_path, opened, caplog):
    left(tmp_path, "older", "abc", hours=2)
    left(tmp_path, "newer", "ab", hours=1)
    assert visit(opened("older", 5), "a") == ""
    cache = opened("ours", 5)
    assert visit(cache, "xyzxyz") == "xyz"
    assert [held(tmp_path, stage) for stage in ("older", "newer", "ours")] == ["a", "b", "xyz"]
    assert not caplog.text


def test_data_larger_than_the_budget_keeps_its_hits_in_every_pass_and_run(tmp_path, opened):
    left(tmp_path, "other", "abc", hours=1)
    cache = opened("ours", 3)
    assert [visit(cache, "abcde") for _ in range(3)] == ["abcde", "de", "de"]
    assert visit(opened("ours", 3), "edcba") == "ed"
    assert held(tmp_path, "other") == ""


def test_a_stages_own_stale_entries_go_after_other_stages_and_only_if_unread(tmp_path, opened):
    left(tmp_path, "ours", "abc", hours=48)
    left(tmp_path, "other", "a", hours=1)
    cache = opened("ours", 4)
    visit(cache, "x")
    assert (held(tmp_path, "ours"), held(tmp_path, "other")) == ("abcx", "")
    visit(cache, "ay")
    assert held(tmp_path, "ours") == "acxy"


def test_the_stages_of_one_run_do_not_evict_each_other(tmp_path, opened):
    left(tmp_path, "first", "abc", hours=1)
    first, second = opened("first", 3), opened("second", 3)
    assert (visit(second, "xx"), visit(first, "abc")) == ("xx", "")


def test_a_stage_that_another_run_is_reading_is_kept_whole(tmp_path, opened):
    left(tmp_path, "theirs", "abc", hours=1)
    cache = opened("ours", 3)
    left(tmp_path, "theirs", "c", hours=-0.01)
    assert (visit(cache, "xx"), held(tmp_path, "theirs")) == ("xx", "abc")


def test_a_small_budget_evicts_only_as_much_as_it_stores(tmp_path, opened):
    left(tmp_path, "large", "abcdefgh", hours=1)
    assert visit(opened("ours", 2), "xyzxyz") == "xyzz"
    assert held(tmp_path, "large") == "cdefgh"


def test_files_that_are_not_entries_are_never_evicted(tmp_path, opened):
    left(tmp_path, "other", "a", hours=48)
    theirs = tmp_path / "features" / "other" / "a" / "model.safetensors"
    (theirs.parent / "a.safetensors").rename(theirs)
    assert visit(opened("ours", 1), "xx") == "xx"
    assert theirs.exists()


def test_deleting_the_cache_during_a_run_only_costs_time(tmp_path, opened, caplog):
    left(tmp_path, "other", [f"{number:02d}" for number in range(100)], hours=1)
    cache = opened("ours", 100)
    visit(cache, "x")
    shutil.rmtree(tmp_path / "features")
    assert visit(cache, "xyxy") == "xy"
    assert not caplog.text


def test_an_entry_evicted_as_it_is_opened_is_computed_without_a_warning(tmp_path, monkeypatch, caplog):
    cache = FeatureCache(tmp_path, "stage", 1)
    cache.fetch("key", features)
    safe_open = safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda path, kind: path.unlink() or safe_open(path, kind))
    assert_features(cache.fetch("key", features))
    assert not caplog.text


def test_a_scan_does_not_count_an_evicted_entry_beside_its_replacement(tmp_path, opened, monkeypatch):
    left(tmp_path, "other", [f"{number:02d}" for number in range(10)], hours=1)
    cache, rival, glob = opened("ours", 10), opened("ours", 10), Path.glob

    def interrupted(self, pattern):
        monkeypatch.undo()
        yield from glob(self, "other/*/*")
        visit(rival, "abcd")
        yield from glob(self, "ours/*/*")

    visit(cache, "x")
    monkeypatch.setattr(Path, "glob", interrupted)
    visit(cache, "y")
    assert len(list(tmp_path.glob("features/other/*/*"))) == 4


def test_racing_writers_evict_only_the_room_that_they_need(tmp_path, opened, caplog):
    left(tmp_path, "other", [f"{number:02d}" for number in range(60)], hours=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: visit(opened("ours", 60), [f"{name}{n}" for n in range(10)]), "abcd"))
    ours, others = (len(list(tmp_path.glob(f"features/{stage}/*/*"))) for stage in ("ours", "other"))
    assert ours == 40
    assert abs(others - 20) <= 4  # Each writer may miss the entry that another is writing.
    assert not caplog.text


def test_an_unwritable_folder_only_costs_time(tmp_path, caplog):
    (tmp_path / "features").write_text("a file where the folder should be")
    assert_features(FeatureCache(tmp_path, "stage", 1).fetch("key", features))
    assert "cannot be written" in caplog.text


def test_racing_writers_leave_whole_entries(tmp_path, caplog):
    def fill(_):
        cache = FeatureCache(tmp_path, "stage", 1)
        return [cache.fetch(f"key{key}", features) for key in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for entries in pool.map(fill, range(4)):
            for entry in entries:
                assert_features(entry)
    assert [path.suffix for path in tmp_path.rglob("*.*")] == [".safetensors"] * 20
    assert not caplog.text


def test_what_a_killed_writer_left_is_cleared_once_it_is_old(tmp_path):
    old, fresh = (tmp_path / "features" / "stage" / "ke" / f"{name}.partial" for name in ("old", "fresh"))
    old.parent.mkdir(parents=True)
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    FeatureCache(tmp_path, "stage", 1).fetch("key", features)
    assert (old.exists(), fresh.exists()) == (False, True)


def test_the_stage_key_follows_weights_and_settings():
    net = nn.BatchNorm1d(2)
    before = stage_key(net, size=1)
    assert before == stage_key(nn.BatchNorm1d(2), size=1) != stage_key(net, size=2)
    net.running_mean += 1
    assert stage_key(net, size=1) != before


def test_the_configured_folder_wins_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "a"))
    assert (cache_folder(), cache_folder(str(tmp_path / "b"))) == (tmp_path / "a", tmp_path / "b")


def test_entries_stay_in_memory_up_to_its_limit_and_still_count_as_used(tmp_path):
    cache = FeatureCache(tmp_path, "stage", budget_gb=1, memory_bytes=100)
    for key in "abc":
        cache.fetch(key, lambda: {"values": torch.ones(10)})
    files = sorted(tmp_path.rglob("*.safetensors"))
    os.utime(files[0], (0, 0))
    cache.fetch("a", dict)
    assert files[0].stat().st_mtime > 0
    for file in files:
        file.unlink()
    again = [cache.fetch(key, lambda: {"values": torch.zeros(10)})["values"].sum() for key in "abc"]
    assert again == [10, 10, 0]
