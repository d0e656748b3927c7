import itertools
import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.nn.crf import CRF
from pipeline.tasks.kie import metrics, text_output
from pipeline.tasks.kie.documents import Span
from pipeline.tasks.kie.inference import Reader, decode, predict_fn
from pipeline.tasks.kie.tags import spans_of, tags_of
from tests.tasks.kie.harness import ENTITIES, document_of, upright


def outputs_for(document, spans, strength=30.0):
    """The outputs of a model that is sure of `spans`."""
    torch.manual_seed(0)
    tags = torch.from_numpy(tags_of(spans, document.length, ENTITIES))[None]
    return decode(CRF(9), strength * F.one_hot(tags, 9), torch.ones_like(tags, dtype=torch.bool), True)


@pytest.mark.parametrize(("seed", "length"), [(0, 1), (1, 2), (2, 4), (3, 4), (4, 4)])
def test_confidences_and_answers_match_enumeration(seed, length):
    torch.manual_seed(seed)
    entities, crf, emissions = ["a", "b"], CRF(5).requires_grad_(False), 2 * torch.randn(1, 6, 5)
    mask, chances = torch.arange(6)[None] < length, defaultdict(float)
    paths = torch.tensor(
        [[*path, *[0] * (6 - length)] for path in itertools.product(range(5), repeat=length)]
    )
    losses = crf(emissions.expand(len(paths), -1, -1), paths, mask.expand(len(paths), -1))
    for path, loss in zip(paths[:, :length].tolist(), losses.tolist(), strict=True):
        for span in spans_of(path, entities):
            chances[span] += math.exp(-loss) * (path[span.first] < 2)

    outputs = decode(crf, emissions, mask, constrained=True)
    [reading] = Reader(entities, False, 0.0).read([document_of(["x" * length])], outputs)
    for span, confidence in [*reading.spans, *reading.fields.values()]:
        assert confidence == pytest.approx(chances[span], abs=1e-5)
    for entity in entities:
        assert reading.fields[entity].span == max((s for s in chances if s.entity == entity), key=chances.get)


def test_constraints_forbid_an_inside_tag_with_no_beginning():
    emissions, mask = 30.0 * F.one_hot(torch.tensor([[4, 8, 5, 6]]), 9), torch.ones(1, 4, dtype=torch.bool)
    assert decode(CRF(9), emissions, mask, constrained=False)["tags"].tolist() == [[4, 8, 5, 6]]
    tags = decode(CRF(9), emissions, mask, constrained=True)["tags"][0].tolist()
    assert all(tags[span.first] < 4 for span in spans_of(tags, ENTITIES))


def test_a_record_copies_the_input_and_points_into_it():
    document = document_of(["AT 1  Rue Æ,", "LYON.", "9.00"])
    outputs = outputs_for(document, [Span("address", 3, 16)])
    [record] = predict_fn([SimpleNamespace(document=document)], outputs, reader=Reader(ENTITIES, False, 0.02))
    address = {
        "text": "1  Rue Æ, LYON.",
        "confidence": 1.0,
        "boxes": [
            {"index": 0, "corners": list(upright(0, 0, 120, 15)), "characters": [3, 12]},
            {"index": 1, "corners": list(upright(0, 20, 50, 35)), "characters": [0, 5]},
        ],
    }
    fields = dict.fromkeys(ENTITIES) | {"address": address}
    assert record == {"id": "page.tsv", "fields": fields, "spans": [{"entity": "address", **address}]}
    assert text_output.files_fn(record) == {"page.txt": "address\t1  Rue Æ, LYON.\n"}


def test_box_level_answers_join_lines_but_not_repeats():
    document = document_of(["AA", "BB", "CC", "9.0", "9.0"])
    spans = [*(Span("address", i, i + 1) for i in (0, 2, 4)), Span("total", 6, 8), Span("total", 9, 11)]
    [reading] = Reader(ENTITIES, True, 0.02).read([document], outputs_for(document, spans))
    answers = {entity: document.text_of(found.span) for entity, found in reading.fields.items()}
    assert answers == {"address": "AA BB CC", "total": "9.0"}


@pytest.mark.parametrize(
    ("text", "cell"),
    [("=1+1", "'=1+1"), ("@x", "'@x"), ("-A1", "'-A1"), ("-0.02", "-0.02"), ("a\tb\u2028c", "a b c")],
)
def test_text_files_hold_only_text(text, cell):
    assert text_output.files_fn({"id": "a.b.tsv", "spans": [{"entity": "x", "text": text}]}) == {
        "a.b.txt": f"x\t{cell}\n"
    }


def scores_of(document, spans):
    examples, reader = [SimpleNamespace(document=document)], Reader(ENTITIES, False, 0.02)
    totals = metrics.score_fn({}, outputs_for(document, spans), examples=examples, reader=reader)
    return metrics.summarize_fn(totals, entities=ENTITIES).metrics


def test_strings_are_scored_once_a_field_against_the_keys():
    keys = {"total": "9.00", "company": "ACME.", "date": "not in the text"}
    gold = [Span("company", 0, 4), Span("total", 5, 8), Span("total", 9, 12)]
    scores = scores_of(
        document_of(["ACME.", "9.00", "9.00"], keys, spans=gold), [Span("company", 0, 3), *gold[1:]]
    )
    assert [scores[name] for name in metrics.STRING_METRICS] == pytest.approx([1 / 2, 1 / 3, 2 / 5])
    assert [scores[f"{entity}-string_f1"] for entity in ("total", "company", "date")] == [1, 0, 0]
    assert scores["overall-mEF"] == pytest.approx(2 / 3)
    assert math.isnan(scores["address-mEF"])


def test_without_keys_the_string_score_is_undefined():
    gold = [Span("total", 0, 3)]
    scores = scores_of(document_of(["9.00"], spans=gold), gold)
    assert scores["overall-mEF"] == 1
    assert math.isnan(scores["string_f1"])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=12), min_size=1, max_size=4)
)
def test_span_scores_pool_counts_over_documents(documents):
    sides = [[spans_of([pair[side] for pair in tags], ENTITIES) for tags in documents] for side in (0, 1)]
    counts = sum(metrics.count_matches(*pair, ENTITIES) for pair in zip(*sides, strict=True))
    scores = metrics.summarize_fn({"spans": counts, "strings": counts}, entities=ENTITIES).metrics
    gold, predicted = ({(i, span) for i, spans in enumerate(side) for span in spans} for side in sides)
    precision, recall = (len(gold & predicted) / (len(side) + 1e-13) for side in (predicted, gold))
    wanted = precision, recall, 2 * precision * recall / (precision + recall + 1e-13), recall
    assert [scores[f"overall-{name}"] for name in metrics.SPAN_METRICS] == pytest.approx(wanted)
    assert all(0 <= value <= 1 or np.isnan(value) for value in scores.values())
