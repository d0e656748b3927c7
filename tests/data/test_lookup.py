from pathlib import Path

import pytest

from pipeline.core.errors import InputError
from pipeline.data import files, lookup
from pipeline.data.files import PathFinder, content_keys
from pipeline.data.lookup import FileIndex, Names
from tests.data.test_files import touch


@pytest.mark.parametrize(
    ("name", "annotation", "wanted", "others"),
    [
        ("a.jpg", "day/boxes.json", "day/a.jpg", ["a.jpg", "day/small/a.jpg"]),
        (
            "../images/a.jpg",
            "day/labels/a.json",
            "day/images/a.jpg",
            ["images/a.jpg", "day/old/images/a.jpg"],
        ),
        ("D:\\night\\a.jpg", "boxes.json", "night/a.png", ["day/a.jpg"]),
        ("a.png", "Annotations/a.xml", "JPEGImages/a.png", ["SegmentationClass/a.png", "masks/a.png"]),
        ("a.jpg", "annotations/val.json", "images/valid/a.png", ["images/train/a.jpg"]),
        ("a.jpg", "annotations/instances_val2017.json", "val2017/a.jpg", ["val2014/a.jpg", "extra/a.jpg"]),
        ("a.jpg", "day/Annotations/a.xml", "day/JPEGImages/a.jpg", ["night/JPEGImages/a.jpg"]),
        ("v1.2", "boxes.json", "v1.2.jpg", ["v1.jpg"]),
    ],
)
def test_the_annotations_path_and_its_split_decide(tmp_path, name, annotation, wanted, others):
    index = FileIndex(touch(tmp_path, *others, wanted), tmp_path)
    assert index.find(name, tmp_path / annotation) == tmp_path / wanted


def test_links_and_copies_are_no_tie(tmp_path):
    first, copy, other = touch(tmp_path, "one/a.jpg", "two/a.jpg", "six/a.jpg")
    copy.write_bytes(first.read_bytes())
    (link := tmp_path / "one/b.jpg").symlink_to(first)
    assert content_keys([first, copy, other, link]) == {first: first, copy: first, other: other, link: first}
    assert FileIndex([first, copy], tmp_path).find("a.jpg") == first
    with pytest.raises(InputError, match=r"could be any of .* Set the key\."):
        FileIndex([first, other], tmp_path, "Set the key.").find("a.jpg")


def test_equal_names_in_many_folders_cost_the_same_for_each_file(monkeypatch):
    calls, endings = [], lookup._folder_endings
    monkeypatch.setattr(lookup, "_folder_endings", lambda parts: calls.append(parts) or endings(parts))
    names = [f"clip{folder}/frame{frame}.jpg" for folder in range(200) for frame in range(2)]
    paths = [Path("/data/images", name) for name in names]
    index, by_name = FileIndex(paths, Path("/data")), Names(zip(names, paths, strict=True))
    assert [index.find(name, Path("/data/train.json")) for name in names] == paths
    assert [by_name.find(name) for name in names] == [[path] for path in paths]
    assert len(calls) <= 4 * len(names)


def test_a_folder_is_listed_once_for_any_number_of_names_in_another_case(tmp_path, monkeypatch):
    paths = touch(tmp_path, *(f"clips/{number}.WAV" for number in range(50)))
    listed, children = [], files.children
    monkeypatch.setattr(files, "children", lambda folder: listed.append(folder) or children(folder))
    finder = PathFinder()
    assert [finder.find(tmp_path, str(path).replace("WAV", "wav")).read_text() for path in paths] == [
        path.read_text() for path in paths
    ]
    assert len(listed) <= 1


def test_a_moved_path_keeps_its_folder_unless_it_is_absolute(tmp_path):
    clip, bare = touch(tmp_path, "train/a.wav", "b.wav")
    finder = PathFinder()
    assert finder.find_moved(tmp_path, "data/train/a.wav") == clip
    assert finder.find_moved(tmp_path, "C:\\sounds\\b.wav") == bare
    assert finder.find_moved(tmp_path, "test/b.wav") is None
