"""Box tables however they are saved, FUNSD and CORD, and the answers that typed boxes give."""

import csv
import json
import shutil

import pytest
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.images import read_image
from pipeline.data.records import Tally
from pipeline.tasks.kie.box_files import read_box_file
from pipeline.tasks.kie.documents import Box, Document, Span
from pipeline.tasks.kie.inference import Reader
from pipeline.tasks.kie.loading import digest
from tests.damage import assert_damage_is_handled
from tests.tasks.kie.harness import ENTITIES, build, document_of, load, tiny_config, upright
from tests.tasks.kie.test_inference import outputs_for, scores_of

CORNERS = ["x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"]
PAGES = {
    "train": {"a": [("TOTAL 4.50", "total"), ("Tea, hot", "item"), ("", "other")], "b": [("Bun", "item")]},
    "test": {"c": [('11" Pie', "item"), ("9.00", "total")]},
}


def words_of(text, row):
    return [
        (word, upright(50 * at, 20 * row, 50 * at + 40, 20 * row + 15))
        for at, word in enumerate(text.split(" "))
    ]


def extent_of(text, row):
    return [0, 20 * row, 50 * len(text.split(" ")) - 10, 20 * row + 15]


def write_pages(root, folder_of, suffix, text_of):
    for split, pages in PAGES.items():
        (root / folder_of(split)).mkdir(parents=True)
        for name, entities in pages.items():
            (root / folder_of(split) / f"{name}{suffix}").write_text(text_of(list(enumerate(entities))))
    return root


def write_pick(root):
    def text_of(entities):
        rows = ([row, *upright(*extent_of(text, row)), text, kind] for row, (text, kind) in entities)
        return "".join(",".join(map(str, cells)) + "\n" for cells in rows)

    return write_pages(root, lambda split: f"{split}/boxes_and_transcripts", ".tsv", text_of)


def write_funsd(root):
    def entity(row, text, kind):
        words = [
            {"text": word, "box": [*corners[:2], *corners[4:6]]} for word, corners in words_of(text, row)
        ]
        return {
            "id": row,
            "text": text,
            "box": extent_of(text, row),
            "label": kind,
            "words": words,
            "linking": [[0, 1]],
        }

    def text_of(entities):
        return json.dumps({"form": [entity(row, *pair) for row, pair in entities]})

    return write_pages(root, lambda split: f"{split}ing_data/annotations", ".json", text_of)


def write_cord(root):
    def entity(row, text, kind):
        words = [
            {"quad": dict(zip(CORNERS, corners, strict=True)), "is_key": int(word == "TOTAL"), "text": word}
            for word, corners in words_of(text, row)
        ]
        return {"words": words, "category": kind, "group_id": 3 + row // 2}

    def text_of(entities):
        return json.dumps({"valid_line": [entity(row, *pair) for row, pair in entities], "roi": {"x1": 0}})

    return write_pages(root, lambda split: f"{split}/json", ".json", text_of)


@pytest.mark.parametrize("write", [write_funsd, write_cord])
def test_the_original_schemas_are_the_same_data_as_picks_layout(tmp_path, write):
    data = load(write(tmp_path / "theirs"), data__val="none")
    assert digest(data) == digest(load(write_pick(tmp_path / "pick"), data__val="none"))
    first, _, last = data.splits["train"][0].groupings
    assert [(word.text, word.corners) for word in first.words] == words_of("TOTAL 4.50", 0)
    if write is write_funsd:
        assert (last.id, last.links) == (2, ((0, 1),))
    else:
        assert (first.group, last.group, first.words[0].is_key) == (3, 4, True)
        assert "Fields that are not read: 3 (e.g. 'roi')" in data.notes
    assets = {"entities": data.entities, "tagging": data.tagging, "characters": ["", "a"], "words": [""]}
    page = next((tmp_path / "theirs").rglob("c.json"))
    [document] = load("gone", Request("predict", assets, page)).splits["predict"]
    assert [(box.text, box.type) for box in document.boxes] == [('11" Pie', None), ("9.00", None)]


@pytest.mark.parametrize("write", [write_funsd, write_cord])
def test_any_damage_gives_a_result_or_our_own_error(tmp_path, write):
    assert_damage_is_handled(tiny_config(write(tmp_path), compile="off"), tmp_path)


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize(
    "header", [None, ["n", *"abcdefgh", "words", "kind"], range(11), ["type", "text", *CORNERS]]
)
def test_a_box_table_reads_the_same_however_it_is_written(tmp_path, delimiter, quoting, header):
    texts = ['SR: 11" PROWESS', "1 HIGH ST, LEEDS; UK", "two\nlines", "9.00"]
    boxes = [Box(at, upright(1.5, 2, 30, 40 + at), text, "total") for at, text in enumerate(texts)]
    reordered = header is not None and header[0] == "type"
    rows = [
        [b.type, b.text, *b.corners] if reordered else [b.place, *b.corners, b.text, b.type] for b in boxes
    ]
    with (tmp_path / "page").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header] * bool(header) + rows)
    tally = Tally()
    assert read_box_file(tmp_path / "page", "pick", tally).boxes(True, tally) == boxes
    assert ("Header lines, skipped: 1 (e.g. page)" in tally.lines()) == bool(header)


@pytest.mark.parametrize(
    "text",
    [
        "index;type;file_name\n1;r;val0000\n2;r;val0001",
        '"val0000"\n"val0001"',
        "Receipts of 2020\n\n1.0\tr\tval0000\n2.0\tr\tval0001",
        "Name\tNote\nval0000.png\ta\nval0001\tb",
    ],
)
def test_a_list_reads_the_same_however_it_is_written(root, demo_root, text):
    (root / "val_samples_list.csv").write_text(text)
    assert digest(load(root)) == digest(load(demo_root))


def test_a_semicolon_table_may_have_decimal_commas_but_no_thousands(tmp_path):
    (tmp_path / "page").write_text("1,5;2;1290;2;1290;9;1,5;9;A")
    assert read_box_file(tmp_path / "page", "sroie", Tally()).lines[0].corners == upright(1.5, 2, 1290, 9)
    (tmp_path / "page").write_text("1,5;2;1.290;2;1.290;9;1,5;9;A")
    with pytest.raises(InputError, match=r"'1\.290' may mark thousands"):
        read_box_file(tmp_path / "page", "sroie", Tally())


def test_an_answer_is_right_however_its_accents_and_spaces_are_encoded():
    gold = [Span("company", 0, 7)]
    assert (
        scores_of(document_of(["Le\xa0Cafe\u0301"], {"company": "Le Café"}, spans=gold), gold)["string_f1"]
        == 1
    )


def test_lists_may_differ_in_kind(root, demo_root):
    (root / "val_samples_list.csv").unlink()
    (root / "val.txt").write_text("val0000\nval0001\n")
    assert digest(load(root)) == digest(load(demo_root))


def test_lists_may_lie_beside_the_folder_and_copies_are_reported(root, demo_root, tmp_path):
    for path in root.glob("*.csv"):
        path.rename(tmp_path / path.name)
    assert digest(load(tmp_path)) == digest(load(demo_root))
    shutil.copy(root / "images/val0000.png", root / "images/test0001.png")
    assert "Documents of test whose page is also in val: 1 (e.g. test0001)" in load(tmp_path).notes


@pytest.mark.parametrize("tagging", ["box_level", "box_and_within_box_level", "document_level"])
def test_a_key_may_list_several_values(tmp_path, tagging):
    for folder in ("boxes_and_transcripts", "entities"):
        (tmp_path / folder).mkdir()
    rows = enumerate([("North", "stop"), ("South", "stop"), ("4.50", "total")])
    lines = [",".join(map(str, [1, *upright(0, 20 * row, 50, 20 * row + 15), *pair])) for row, pair in rows]
    (tmp_path / "boxes_and_transcripts/a.tsv").write_text("\n".join(lines))
    (tmp_path / "entities/a.txt").write_text('{"stop": ["North", "South"], "total": [4.50], "tip": []}')
    [document] = load(tmp_path, data__val="none", data__tagging=tagging).splits["train"]
    found = [(span.entity, document.text_of(span)) for span in document.spans]
    assert found == document.key_texts == [("stop", "North"), ("stop", "South"), ("total", "4.50")]


def test_boxes_drawn_before_exif_rotation_land_on_their_text(tmp_path):
    write_pick(tmp_path)
    stored, exif = Image.new("L", (100, 60)), Image.Exif()
    stored.paste(255, tuple(extent_of("Bun", 0)))
    exif[274] = 6
    (tmp_path / "train/images").mkdir()
    stored.save(tmp_path / "train/images/b.png", exif=exif)
    document = load(tmp_path, data__val="none", data__box_frame="stored").splits["train"][1]
    assert tuple(document.extents[0]) == read_image(document.image).getbbox()


def answers(document, spans, **options):
    [reading] = Reader(ENTITIES, True, 0.02, **options).read([document], outputs_for(document, spans))
    return {entity: document.text_of(found.span) for entity, found in reading.fields.items()}, reading


def test_word_boxes_join_over_a_repeated_word_but_not_over_a_repeated_phrase():
    lines = [
        ("company", "Bo Bo Tan"),
        ("address", "9 , Quay Road ,"),
        ("address", "Quay End"),
        *[("total", "RM 9")] * 2,
    ]
    typed = [
        (word, corners, kind)
        for row, (kind, text) in enumerate(lines)
        for word, corners in words_of(text, row)
    ]
    document = Document("a", None, [Box(at, corners, word) for at, (word, corners, _) in enumerate(typed)])
    spans = [
        Span(kind, document.starts[at], document.starts[at + 1] - 1) for at, (*_, kind) in enumerate(typed)
    ]
    wanted = {"company": "Bo Bo Tan", "address": "9 , Quay Road , Quay End", "total": "RM 9"}
    assert answers(document, spans)[0] == wanted


def test_with_box_level_tagging_an_answer_is_whole_boxes(demo_root):
    document = document_of(["LOYOE", "CARD", "9.00"])
    found, reading = answers(document, [Span("company", 0, 3), Span("total", 8, 11)], whole_boxes=True)
    assert found == {"company": "LOYOE", "total": "9.00"}
    assert [one.span for one in reading.spans] == [Span("company", 0, 4), Span("total", 9, 12)]
    assert build(demo_root, data__tagging="box_level").predict_fn.keywords["reader"].whole_boxes
