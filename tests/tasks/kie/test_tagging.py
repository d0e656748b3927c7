import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.tasks.kie.alignment import Finder
from pipeline.tasks.kie.documents import Box, Document, Span, cut_texts, in_reading_order
from pipeline.tasks.kie.tagging import BOX, DOCUMENT, WITHIN_BOX, Tagger
from pipeline.tasks.kie.tags import spans_of, tags_of
from tests.tasks.kie.harness import ENTITIES, document_of, upright

seeded = settings(max_examples=150, derandomize=True, deadline=None)
box_texts = st.lists(
    st.text("AB1.,- é東ß", min_size=1, max_size=8).map(lambda text: text.strip() or " "), min_size=1
)


def found(texts, value, alignment="literal"):
    matches, way = Finder(texts, alignment).find(value)
    return [document_of(texts).text_of(Span("", *match)) for match in matches], way


@pytest.mark.parametrize(
    ("texts", "value", "matches", "way"),
    [
        (["(M) SDN BHD.", "X"], "(M) SDN BHD.", ["(M) SDN BHD."], "literally"),
        (["1 MAIN ST,", "LEEDS."], "1 MAIN ST, LEEDS.", ["1 MAIN ST, LEEDS."], "literally"),
        (["1900", "19.00", "9.005", "1,9.00", "RM9.00", "9.00"], "9.00", ["9.00", "9.00"], "literally"),
        (["1900", "900", "90.0"], "9.00", [], None),
        (["9,00"], "9.00", ["9,00"], "loosely"),
        (["SHOPPING", "SHOP"], "SHOP", ["SHOP"], "literally"),
        (["NO.5, Main St."], "NO. 5, MAIN ST.", ["NO.5, Main St."], "loosely"),
        (["(5. MAIN ST)."], "(5, MAIN ST).", ["(5. MAIN ST)."], "loosely"),
        (["始発東京駅行"], "東京駅", ["東京駅"], "loosely"),
        (["CAFÉ"], "CAFE\u0301", ["CAFÉ"], "loosely"),
        (
            ["HI", "HAPPY SNACKS ENTYERPRISE", "TEL"],
            "HAPPY SNACKS ENTERPRISE",
            ["HAPPY SNACKS ENTYERPRISE"],
            "approximately",
        ),
        (["SOME OTHER ENTERPRISE"], "HAPPY SNACKS ENTERPRISE", [], None),
        (["2018-03-04 10:20:31"], "2018-03-05 10:20:31", [], None),
        (["A"], "...", [], None),
    ],
)
def test_alignment(texts, value, matches, way):
    assert found(texts, value) == (matches, way)


def test_picks_alignment_has_its_faults():
    assert found(["1900", "LEEDS."], "9.00", "pick")[0] == ["900"]
    assert found(["1900", "LEEDS."], "LEEDS.", "pick")[0] == ["LEEDS"]


@seeded
@given(box_texts, st.data())
def test_whole_boxes_are_always_found_literally(texts, data):
    texts = [text for text in texts if text != " "] or ["A"]
    first = data.draw(st.integers(0, len(texts) - 1))
    value = " ".join(texts[first : data.draw(st.integers(first + 1, len(texts)))])
    matches, way = found(texts, value)
    assert (set(matches), way) == ({value}, "literally")


@seeded
@given(box_texts, st.text("AB1.,- é東ß", min_size=1, max_size=30), st.sampled_from(["literal", "pick"]))
def test_matches_lie_inside_the_text(texts, value, alignment):
    matches, way = Finder(texts, alignment).find(value.strip() or "A")
    assert bool(matches) == bool(way)
    assert all(0 <= first <= last < len("".join(texts)) for first, last in matches)


@pytest.mark.parametrize(
    ("tagging", "texts"),
    [
        (BOX, ["1 MAIN ST,", "LEEDS.", "TOTAL 9.00"]),
        (WITHIN_BOX, ["1 MAIN ST,", "LEEDS.", "9.00"]),
        (DOCUMENT, ["1 MAIN ST, LEEDS.", "9.00", "9.00"]),
    ],
)
def test_tagging_types(tagging, texts):
    keys, types = {"address": "1 MAIN ST, LEEDS.", "total": "9.00"}, ["address", "address", "total", "cash"]
    document = Tagger(ENTITIES, tagging).tag(
        document_of(["1 MAIN ST,", "LEEDS.", "TOTAL 9.00", "9.00"], keys, types)
    )
    assert [document.text_of(span) for span in document.spans] == texts


def test_a_later_key_wins_an_overlap_and_it_is_reported():
    tagger = Tagger(ENTITIES, DOCUMENT)
    document = tagger.tag(document_of(["ACME 7 HIGH ST"], {"company": "ACME 7", "address": "7 HIGH ST"}))
    assert document.spans == [Span("company", 0, 4), Span("address", 5, 13)]
    assert tagger.tally.lines() == ["Spans that a later one overlaps: 1 (e.g. page)"]


@seeded
@given(st.lists(st.integers(0, 8), max_size=30))
def test_spans_survive_the_trip_through_tags(tags):
    spans = spans_of(tags, ENTITIES)
    assert spans_of(tags_of(spans, len(tags), ENTITIES).tolist(), ENTITIES) == spans
    assert sum(last - first + 1 for _, first, last in spans) == sum(tag != 8 for tag in tags)


def test_cutting_keeps_what_is_left_of_each_span():
    spans = [Span("company", 1, 2), Span("date", 4, 4), Span("address", 5, 11)]
    document = cut_texts(document_of(["ABCDE", "FGHIJ", "KL"], spans=spans), 3)
    assert [(s.entity, document.text_of(s)) for s in document.spans] == [
        ("company", "BC"),
        ("address", "FGH KL"),
    ]


@pytest.mark.parametrize(("order", "texts"), [("rows", "TOTAL 9.00 CASH"), ("centre", "9.00 TOTAL CASH")])
def test_reading_order(order, texts):
    places = {"CASH": (0, 16, 40, 36), "9.00": (90, 8, 120, 28), "TOTAL": (0, 10, 50, 30)}
    boxes = [Box(0, upright(*place), text) for text, place in places.items()]
    assert [box.text for box in in_reading_order(Document("", None, boxes), order).boxes] == texts.split()
