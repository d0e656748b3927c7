import os
from concurrent.futures import ThreadPoolExecutor

import pytest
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
