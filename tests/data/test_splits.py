import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data.splits import carve_validation, split_files, split_of


def keys(**values):
    return {"train": "", "val": "", "test": ""} | values


@pytest.fixture
def files(tmp_path):
    paths = [
        tmp_path / name for name in ("instances_train2017.json", "Valid/a.json", "night.json", "rain.json")
    ]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    return paths


def test_only_whole_words_name_a_split():
    names = ["sg_test", "VALIDATION", "restraint", "latest", "train_and_val"]
    assert list(map(split_of, names)) == ["test", "val", None, None, None]


def test_splits_are_found_by_convention(tmp_path, files):
    assert split_files(tmp_path, keys(), files) == {"train": [files[0]], "val": [files[1]]}


def test_named_files_win(tmp_path, files):
    assert split_files(tmp_path, keys(val="none"), files) == {"train": [files[0]]}
    assert split_files(tmp_path, keys(train="valid\\a.json"), files) == {"train": [files[1]]}
    assert split_files(tmp_path, keys(val="night.json, rain.json"), files) == {
        "train": [files[0]],
        "val/night": [files[2]],
        "val/rain": [files[3]],
    }
    assert split_files(tmp_path, keys(train="night.json,rain.json"), files)["train"] == files[2:]


def test_missing_and_ambiguous_files_are_refused(tmp_path, files):
    with pytest.raises(InputError, match=r"config\.data\.val='nigt\.json'.*Did you mean night\.json"):
        split_files(tmp_path, keys(val="nigt.json"), files)
    with pytest.raises(InputError, match=r"Name one in config\.data\.train"):
        split_files(tmp_path, keys(), [*files, tmp_path / "train.json"])


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(0, 500), min_size=8, unique=True), st.floats(0.01, 0.99))
def test_carving_partitions_whole_groups_whatever_the_order(items, fraction):
    def group(item):
        return str(item // 3)

    train, val = carve_validation(items, fraction, group)
    groups = set(map(group, items))
    assert sorted(train + val) == sorted(items)
    assert train
    assert val
    assert not set(map(group, train)) & set(map(group, val))
    assert abs(len(set(map(group, val))) - fraction * len(groups)) <= 1
    assert carve_validation(items[::-1], fraction, group)[1] == val[::-1]
