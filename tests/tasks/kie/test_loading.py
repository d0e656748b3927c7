import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.records import Tally
from pipeline.tasks.kie import formats
from pipeline.tasks.kie.box_files import read_box_file
from pipeline.tasks.kie.loading import digest
from tests.tasks.kie.harness import ENTITIES, as_sroie, build, edit, load, without_types

BOXES, KEYS = "boxes_and_transcripts/train0001.tsv", "entities/train0001.txt"
CORNERS = "1,1,9,1,9,9,1,9"


def notes(data):
    return "\n".join(data.notes)


def sizes(data):
    return {name: len(documents) for name, documents in data.splits.items()}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.tuples(*[st.floats(-99, 9999).map(lambda x: round(x, 2))] * 8),
            st.text("aB1,; \té東", max_size=12),
            st.sampled_from(["other", "total", "tax-id"]),
        ),
        min_size=1,
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", " \n\n"]),
    st.sampled_from(["pick", "sroie"]),
)
def test_boxes_read_back_as_written(rows, encoding, ending, format):
    rows = [*rows, ((0.0,) * 8, "no comma", "other"), ((0.0,) * 8, "one, comma", "other")]
    pattern = "7,{},{},{}" if format == "pick" else "{},{}"
    text = "".join(pattern.format(", ".join(map(str, corners)), *rest) + ending for corners, *rest in rows)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "page"
        path.write_bytes(text.encode(encoding))
        boxes = read_box_file(path, format, Tally()).boxes(format == "pick", Tally())
    assert boxes == [
        (place, corners, text.strip() or " ", kind if format == "pick" else None)
        for place, (corners, text, kind) in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("written", "texts", "reported"),
    [
        (['"1 HIGH ST, LEEDS"', '"11"" PIPE"', "A"], ["1 HIGH ST, LEEDS", '11" PIPE', "A"], True),
        (["1 HIGH ST, LEEDS", "A,", "B,", ","], ["1 HIGH ST, LEEDS", "A", "B", " "], True),
        (["1 HIGH ST,,", "A,", "B,"], ["1 HIGH ST,", "A", "B"], True),
        (['"THANK YOU"', '11" PIPE'], ['"THANK YOU"', '11" PIPE'], False),
        (['"A, B"', "1 HIGH ST,", "C"], ["A, B", "1 HIGH ST,", "C"], True),
        (['"SR: 11"" PROWESS"', "A, B", '14" PIPE'], ['SR: 11" PROWESS', "A, B", '14" PIPE'], True),
    ],
)
def test_a_spreadsheets_quotes_and_padding_are_told_from_the_texts_own(tmp_path, written, texts, reported):
    (tmp_path / "page").write_text("".join(f"{CORNERS},{text}\n" for text in written) + ",,,\n")
    tally = Tally()
    assert [box.text for box in read_box_file(tmp_path / "page", "sroie", tally).boxes(False, tally)] == texts
    assert any(line.startswith("Box files") for line in tally.lines()) == reported


def test_files_as_people_save_them_give_the_same_data(root, demo_root):
    for index, path in enumerate(sorted(p for p in root.rglob("*.*") if p.suffix != ".png")):
        text = path.read_text().replace("\n", " \r\n\r\n").replace("receipt,", "receipt,C:\\scans\\")
        path.unlink()
        path.with_suffix(path.suffix.upper()).write_bytes(text.encode(["utf-8-sig", "utf-16"][index % 2]))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    assert digest(load(root)) == digest(load(demo_root))


@pytest.mark.parametrize("suffixes", [(".csv", ".json"), (".txt", ".txt")])
def test_raw_sroie_gives_what_picks_layout_gives(demo_root, tmp_path, suffixes):
    data = load(as_sroie(demo_root, tmp_path, suffixes))
    assert (data.tagging, data.entities) == ("document_level", ENTITIES)
    assert digest(data) == digest(load(demo_root, data__tagging="document_level"))


def test_a_changed_key_changes_the_digest(root, demo_root):
    edit(root / KEYS, lambda text: text.replace('"total": "', '"total": "1'))
    assert digest(load(root)) != digest(load(demo_root))


def test_a_key_written_as_a_number_keeps_its_digits(tmp_path):
    (tmp_path / "keys").write_text('{"total": 9.00, " date ": 20180304, "company": null, "address": " "}')
    assert formats.read_keys(tmp_path / "keys", Tally()) == {"total": "9.00", "date": "20180304"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (BOXES, f"1,{CORNERS},A,other\n\n2,1,1,9,B,other", r"train0001.tsv, line 3: there are 6 fields"),
        (BOXES, "1,1,1,9,1,9,x,1,9,A,other", r"train0001.tsv, line 1: y3 should be a finite number"),
        (BOXES, "1,1,1,9,1,9,nan,1,9,A,other", "y3 should be a finite number"),
        (BOXES, "1,1,1,9,1,9,1e9,1,9,A,other", "beyond 1,000,000 pixels"),
        (BOXES, f"1\t{CORNERS}\tA\tother", "with commas, tabs or semicolons"),
        (BOXES, f"1,{CORNERS},A,other\n\n2,{CORNERS},B", r"train0001.tsv, line 3: the type is missing"),
        (BOXES, "\n", "train0001.tsv has no boxes"),
        (KEYS, '{"total": ', r"train0001.txt, line 1, column 11: not valid JSON"),
        (KEYS, '["9.00"]', "train0001.txt: the file should be a JSON object"),
        (KEYS, '{"total": [["9.00"]]}', "train0001.txt: the value of 'total' should be some text"),
        (KEYS, '{"overall": "9.00"}', "'overall' is the name of their total"),
        (KEYS, None, "train0001.tsv has no key file"),
        ("images/train0001.png", None, "train0001.tsv has no image"),
        ("images/train0001.png", "no picture", "train0001.png cannot be read as an image"),
        (BOXES, "1,900,900,990,900,990,990,900,990,A,other", "1 of 1 boxes lie outside"),
        ("boxes_and_transcripts/train0001.csv", "", "the same document's boxes"),
        ("val_samples_list.csv", "1,receipt,val0000\n2,receipt,val001", "line 2: .* Did you mean val0001"),
        ("val_samples_list.csv", "val0000,1", "line 1: there are 2 fields"),
        ("val_samples_list.csv", "", "val_samples_list.csv is empty"),
    ],
)
def test_a_bad_file_is_named(root, name, content, message):
    (root / name).unlink() if content is None else (root / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(root, model__backbone="test_resnet")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__tagging": "box"}, "config.data.tagging must be one of"),
        ({"data__tagging": "box_level", "data__box_types": "no"}, "needs a type for each box"),
        ({"data__entities": ("totl",)}, "no entity 'totl'. Did you mean total"),
        ({"data__max_boxes": 0}, "config.data.max_boxes must be 1 or more, not 0"),
        ({"model__heads": 3}, "should be a multiple of config.model.heads=3"),
        ({"model__backbone": "resnet17"}, "is not a timm model"),
    ],
)
def test_a_bad_setting_is_named(demo_root, changes, message):
    with pytest.raises(InputError, match=message):
        build(demo_root, **changes)


def test_a_folder_in_no_known_layout_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no OCR boxes"):
        load(tmp_path)


def test_data_with_no_gold_span_is_refused(root):
    for path in (root / "entities").iterdir():
        path.write_text('{"total": "nowhere"}')
    with pytest.raises(InputError, match="train has no gold span of total, because no key is in"):
        load(root, Request("check"), data__tagging="document_level")


def test_check_reports_alignment_and_cuts(root):
    edit(root / KEYS, lambda text: json.dumps(json.loads(text) | {"date": "never"}))
    whole, cut = load(root, Request("check")), load(root, data__max_boxes=9, data__max_box_chars=12)
    assert "date: 11 of 12 keys aligned (11 literally)" in notes(whole)
    assert "date of train0001" in notes(whole)
    assert "max_box_chars=200 cut nothing" in notes(whole)
    before, after = ([d for documents in data.splits.values() for d in documents] for data in (whole, cut))
    boxes = sum(len(a.boxes) - len(b.boxes) for a, b in zip(before, after, strict=True))
    characters = sum(a.starts[len(b.boxes)] - b.length for a, b in zip(before, after, strict=True))
    assert f"cut {boxes} boxes from" in notes(cut)
    assert f"and {characters} characters from 12 documents" in notes(cut)


def test_without_keys_or_images_the_types_are_the_entities(root):
    shutil.rmtree(root / "entities")
    shutil.rmtree(root / "images")
    data = load(root)
    assert (data.tagging, data.entities) == ("box_level", ENTITIES)
    assert "Documents with no image, drawn on a blank page: 12" in notes(data)
    with pytest.raises(InputError, match="string_f1 needs a key file"):
        build(root)


def test_an_index_column_is_not_taken_for_a_corner(demo_root):
    with pytest.raises(InputError, match="a column too many"):
        load(demo_root, data__format="sroie")


def test_other_data_brings_its_own_images(root, demo_root):
    request, named = Request("eval", build(demo_root).assets, root, "val"), str(demo_root / "images")
    assert load(root, data__images=named).splits["val"][0].image.parent == demo_root / "images"
    assert load("gone", request, data__images=named).splits["val"][0].image.parent == root / "images"


def test_with_no_lists_validation_is_carved(root):
    for path in root.glob("*.csv"):
        path.unlink()
    assert sizes(load(root, data__val_fraction=0.25)) == {"train": 9, "val": 3}
    assert sizes(load(root, data__val="none")) == {"train": 12}


def test_a_folder_for_each_split(demo_root, tmp_path):
    for split in ("train", "test"):
        as_sroie(demo_root, tmp_path / split)
    assert sizes(load(tmp_path)) == {"train": 11, "val": 1, "test": 12}


def test_the_vocabulary_comes_from_training_alone_and_travels(root, demo_root):
    assets = json.loads(json.dumps(build(demo_root).assets))
    edit(root / "boxes_and_transcripts/val0000.tsv", lambda text: f"{text}1,{CORNERS},€€,other")
    edit(root / "entities/val0000.txt", lambda text: json.dumps(json.loads(text) | {"tip": "€€"}))
    assert build(root).assets == assets
    data = load("gone", Request("eval", assets, root, "all"))
    assert sizes(data) == {"all": 12}
    assert "Characters that training lacks" in notes(data)
    assert "Keys of other entities than the model's, not used: 1 (e.g. tip)" in notes(data)


def for_prediction(demo_root, path, **changes):
    data = load("gone", Request("predict", build(demo_root).assets, path), **changes)
    return [[box.text for box in document.boxes] for document in data.splits["predict"]], notes(data)


def test_a_labelled_file_gives_prediction_the_same_text(root, demo_root):
    labelled, said = for_prediction(demo_root, root)
    assert "Files with a type column, which prediction ignores: 12" in said
    for path in (root / "boxes_and_transcripts").iterdir():
        edit(path, without_types)
    for path in (root, root / "boxes_and_transcripts"):
        plain, said = for_prediction(demo_root, path, model__backbone="test_resnet")
        assert plain == labelled
        assert "type column" not in said
    assert for_prediction(demo_root, root / BOXES)[0][0] in labelled


def test_prediction_asks_when_a_last_column_is_unclear(demo_root, tmp_path):
    (tmp_path / "page.tsv").write_text(f"1,{CORNERS},A,header\n" * 5)
    with pytest.raises(InputError, match=r"config\.data\.box_types=yes"):
        for_prediction(demo_root, tmp_path)
    assert for_prediction(demo_root, tmp_path, data__box_types="yes")[0] == [["A"] * 5]
    assert for_prediction(demo_root, tmp_path, data__box_types="no")[0] == [["A,header"] * 5]


def test_prediction_from_images_alone_says_that_ocr_is_needed(demo_root):
    for path in (demo_root / "images", demo_root / "images" / "val0000.png"):
        with pytest.raises(InputError, match="does no OCR"):
            for_prediction(demo_root, path)


@pytest.mark.realdata
def test_the_shared_receipts_align_and_nothing_is_cut(shared):
    data = load(shared / "data/kie/sroie", Request("check"))
    assert sizes(data) == {"train": 400, "val": 100}
    documents = [*data.splits["train"], *data.splits["val"]]
    assert sum(len(document.boxes) for document in documents) == 26_465
    assert "max_box_chars=200 cut nothing" in notes(data)
    for document in documents:
        text, tagged = " ".join(box.text for box in document.boxes), map(document.text_of, document.spans)
        if (address := document.keys.get("address")) and f" {address} " in text:
            assert address in tagged
    assert sum(len({span.entity for span in document.spans}) for document in documents) >= 1990
