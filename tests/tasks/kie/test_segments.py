"""Pages that list their entities: reading them, and scoring them."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.run.loop.scoring import add
from pipeline.tasks.kie import metrics
from pipeline.tasks.kie.documents import Piece
from pipeline.tasks.kie.entities import entity_from, entity_of, spans_in
from pipeline.tasks.kie.loading import digest
from tests.damage import assert_damage_is_handled
from tests.tasks.kie.harness import build, load
from tests.tasks.kie.pages import LINKED, change_page, linked_config, page_of, write_pages

PAGE = [
    (0, 0, [("2", ("count", 0)), ("Green tea", ("name", 0))]),
    (150, 0, [("4.50", ("price", 0))]),
    (16, 1, [("large", ("name", 0))]),
    (0, 2, [("TOTAL", ("total", 0))]),
    (150, 2, [("4.50", ("total", 0)), ("!", None)]),
]


@pytest.fixture
def pages(tmp_path):
    root = write_pages(tmp_path / "pages", train=3, val=1)
    (root / "jsons/val0.json").write_text(json.dumps(page_of(PAGE)))
    return root


def texts_of(document):
    return [
        (entity.label, [document.text_of(span) for span in spans_in(entity, document)])
        for entity in document.entities
    ]


def gold_scores(task, split="val"):
    totals = {}
    for example in task.splits[split]:
        batch = task.collate_fn([example])
        add(totals, task.score_fn(batch, task.baselines["gold tags"](task.model, batch), examples=[example]))
    return task.summarize_fn(totals).metrics


@pytest.mark.parametrize("by_character", [False, True])
def test_entities_may_span_boxes_or_share_one(tmp_path, by_character):
    write_pages(tmp_path, train=3, val=1, by_character=by_character)
    (tmp_path / "jsons/val0.json").write_text(json.dumps(page_of(PAGE, by_character)))
    data = load(tmp_path)
    assert (data.entities, data.tagging) == (["count", "name", "price", "total"], "entity_level")
    assert texts_of(data.splits["val"][0]) == [
        ("count", ["2"]),
        ("name", ["Green tea", "large"]),
        ("price", ["4.50"]),
        ("total", ["TOTAL", "4.50"]),
    ]


def test_the_files_order_and_ids_do_not_reach_the_model(pages):
    def scramble(page):
        page["document"].reverse()
        for word in (word for segment in page["document"] for word in segment["words"]):
            word["id"] = str(100 - 3 * word["id"])
        for entity in page["label_entities"]:
            entity["word_idx"] = [100 - 3 * key for key in entity["word_idx"]]

    before = build(pages, **LINKED).splits["val"][0].arrays
    change_page(pages / "jsons/val0.json", scramble)
    torch.testing.assert_close(build(pages, **LINKED).splits["val"][0].arrays, before)


def test_a_tilted_page_is_read_as_the_level_one(pages):
    def tilt(page):
        turn = np.array([[math.cos(0.3), math.sin(0.3)], [-math.sin(0.3), math.cos(0.3)]])
        for segment in page["document"]:
            corners = np.array(segment["box"])[[[0, 1], [2, 1], [2, 3], [0, 3]]]
            segment["bndbox"] = (corners @ turn).tolist()

    level = build(pages, **LINKED).splits["val"][0].arrays
    change_page(pages / "jsons/val0.json", tilt)
    tilted = build(pages, **LINKED).splits["val"][0].arrays
    for arrays in (level, tilted):
        del arrays["boxes"]  # They point into the image, which is not turned.
        arrays["relations"][..., 3] = 0  # The ratios of equal heights are rounding noise, scaled to [0, 1].
    torch.testing.assert_close(tilted, level)
    assert [box.place for box in load(pages).splits["val"][0].boxes] != [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p["label_entities"][1]["word_idx"].append(77), r"label_entities\[1\]: word_idx has 77"),
        (lambda p: p["label_entities"][0].pop("label"), r"label_entities\[0\]: 'label' is missing"),
        (lambda p: p["document"][1]["words"][0].update(id=0), r"document\[1\]: the word id 0 is used twice"),
        (lambda p: p["document"][2].update(box=[1, 2]), r"document\[2\]: box should be a list of 4"),
        (lambda p: p["document"][2].update(bndbox=[1, 2, 3, 4]), r"document\[2\]: a corner of bndbox"),
        (lambda p: p["document"][3].pop("words"), r"document\[3\]: 'words' is missing"),
        (lambda p: p.pop("label_entities"), "'label_entities' is missing.*predict needs none"),
    ],
)
def test_a_bad_record_is_named(pages, change, message):
    change_page(pages / "jsons/val0.json", change)
    with pytest.raises(InputError, match=rf"val0\.json: {message}"):
        load(pages)


def test_any_pages_give_a_result_or_our_own_error(pages):
    assert_damage_is_handled(linked_config(pages, compile="off"), pages)


def test_a_text_that_its_words_do_not_spell_is_replaced_and_reported(pages):
    clean = digest(load(pages))
    change_page(pages / "jsons/val0.json", lambda page: page["document"][0].update(text="tea 2 Green"))
    data = load(pages)
    assert digest(data) == clean
    assert any("differs from their words" in note and "val0.json:document[0]" in note for note in data.notes)


def test_prediction_needs_no_labels_and_no_words(pages):
    def strip(page):
        del page["label_entities"]
        for segment in page["document"]:
            del segment["words"]

    task = build(pages, **LINKED)
    change_page(pages / "jsons/val0.json", strip)
    [document] = load(pages, Request("predict", task.assets, pages / "jsons/val0.json")).splits["predict"]
    assert document.boxes == [box._replace(type=None) for box in task.splits["val"].documents[0].boxes]


def test_other_formats_cannot_be_tagged_by_entity(demo_root):
    with pytest.raises(InputError, match="entity_level needs pages that list their entities"):
        load(demo_root, data__tagging="entity_level")


@pytest.mark.parametrize(
    ("changes", "precision", "recall"),
    [
        (LINKED, 1, 1),
        ({}, 3 / 5, 3 / 4),  # Without links, the price divides the name.
        ({"data__tagging": "box_level"}, 1 / 5, 1 / 4),
        (LINKED | {"data__max_boxes": 3}, 1, 3 / 4),
        (LINKED | {"data__max_box_chars": 6}, 3 / 4, 3 / 4),
        (LINKED | {"data__entities": ("name", "total")}, 1, 1),
    ],
)
def test_what_gold_tags_cannot_express_counts_as_missed(pages, changes, precision, recall):
    scores = gold_scores(build(pages, **changes | {"monitor__metric": "f1"}))
    assert (scores["entity_precision"], scores["entity_recall"]) == pytest.approx((precision, recall))
    assert scores["f1"] == scores["entity_f1"]


def test_a_label_that_training_lacks_counts_as_missed(pages):
    change_page(pages / "jsons/val0.json", lambda page: page["label_entities"][0].update(label="tip"))
    scores = gold_scores(build(pages, **LINKED))
    assert (scores["entity_precision"], scores["entity_recall"]) == (1, 3 / 4)


def test_f1_is_the_string_score_until_a_field_repeats(root):
    keys = root / "entities/val0000.txt"
    change_page(keys, lambda values: values.update(company="not on the page"))
    single = gold_scores(build(root))
    assert single["f1"] == single["string_f1"] < single["entity_f1"]
    change_page(keys, lambda values: values.update(total=[values["total"], "0.01"]))
    repeated = gold_scores(build(root))
    assert repeated["f1"] == repeated["entity_f1"] > repeated["string_f1"]


_PIECES = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=3)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(_PIECES, _PIECES)
def test_two_entities_match_when_their_characters_do_spaces_aside(one, other):
    texts = {0: "a  b c", 1: " de  f"}
    sides = [[Piece(box, start, start + length) for box, start, length in side] for side in (one, other)]
    characters = [
        {(box, at) for box, start, stop in side for at in range(start, stop) if texts[box][at] != " "}
        for side in sides
    ]
    counts = metrics.count_entities(*([entity_from("x", side, texts)] for side in sides), ["x"])
    assert counts.sum(0).tolist() == [characters[0] == characters[1], 1, 1]


def joined_along_rows(document):
    """The typed boxes as entities. Those of one label that overlap by half the lower one's height are one."""
    groups = {span: {span} for span in document.spans}
    for one, other in itertools.combinations(document.spans, 2):
        tops, bottoms = document.extents[[document.pieces(span)[0][0] for span in (one, other)]].T[1::2]
        if one.entity == other.entity and bottoms.min() - tops.max() > (bottoms - tops).min() / 2:
            groups |= dict.fromkeys(both := groups[one] | groups[other], both)
    return [entity_of(sorted(spans), document) for spans in groups.values()]


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("name", "entities", "by_segment", "by_row"), [("cord", 1154, 0.379, 0.753), ("funsd", 1012, 0.837, None)]
)
def test_perfect_segment_labels_reach_the_data_sets_stated_ceilings(
    shared, name, entities, by_segment, by_row
):
    root = shared / "data/kie" / name
    names = sorted((root / "labels.txt").read_text().split())
    assets = {"entities": names, "characters": ["<unk>"], "words": ["<unk>"], "tagging": "box_level"}
    task = build(root, Request("eval", assets, split="val"), data__tagging="box_level")
    assert gold_scores(task)["entity_f1"] == pytest.approx(by_segment, abs=5e-4)
    documents = task.splits["val"].documents
    assert sum(len(document.entities) for document in documents) == entities
    if by_row:
        counts = sum(metrics.count_entities(one.entities, joined_along_rows(one), names) for one in documents)
        right, predicted, gold = counts.sum(0)
        assert 2 * right / (predicted + gold) == pytest.approx(by_row, abs=5e-4)
    linked = build(root, Request("eval", assets | {"tagging": "entity_level"}, split="val"), **LINKED)
    assert gold_scores(linked)["entity_f1"] > 0.99
