import unicodedata

import pytest

from pipeline.core.errors import InputError
from pipeline.data.files import find_path, list_files
from pipeline.data.lookup import FileIndex


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return [root / name for name in names]


def test_listing_skips_litter_and_ignores_the_case_of_suffixes(tmp_path):
    wanted = touch(tmp_path, "a [1].JPG", "sub/b.jpg")
    touch(tmp_path, "._a.jpg", ".DS_Store", "__MACOSX/c.jpg", ".cache/d.jpg", "e.txt")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list_files(tmp_path, {".jpg"}) == wanted[:1]
    assert list_files(tmp_path, {".jpg"}, recursive=True) == wanted


def test_paths_are_found_in_any_case_and_with_windows_separators(tmp_path):
    [path] = touch(tmp_path, "Train/Labels.JSON")
    assert find_path(tmp_path, "absent", "train\\labels.json") == path
    assert find_path(tmp_path, "train/other.json") is None


def test_index_finds_names_from_another_machine(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café.PNG")
    paths = touch(tmp_path, "train/1.jpg", "val/1.jpg", f"val/{decomposed}", "val/v1.2.jpg")
    index = FileIndex(paths, tmp_path)
    assert index.find("C:\\data\\val\\1.jpg") == paths[1]
    assert index.find("1.jpg", near=tmp_path / "train" / "labels.json") == paths[0]
    assert index.find("café.png") == paths[2]
    assert index.find("v1.2") == paths[3]
    assert index.find("2.jpg") is None
    with pytest.raises(InputError, match="could be any of"):
        index.find("1.jpg")
