import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.tokenizers import word_tokenizer
from pipeline.tasks.speech import baselines, metrics
from pipeline.tasks.speech.annotations import Utterance
from pipeline.tasks.speech.examples import Speller
from pipeline.tasks.speech.prompts import Prompt

WORDS = st.lists(st.sampled_from("abc"), max_size=7)
SPELLER = Speller(word_tokenizer(["one two three yes no"], wraps=False), max_answer_tokens=9)


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for count, word in enumerate(first, start=1):
        above, row = row, [count]
        for place, other in enumerate(second):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def tokens(texts):
    rows = [torch.tensor(SPELLER.answer(text)[0]) for text in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def batch_of(*asked):
    """From (task, question, reference) triples."""
    examples = [
        SimpleNamespace(utterance=Utterance(("a.wav",), (), 1, "", *row), prompt=Prompt("<", ">"))
        for row in asked
    ]
    answer = tokens(row[2] for row in asked)
    return {
        "asked": [one.utterance for one in examples],
        "answer": answer,
        "answer_mask": answer > 0,
    }, examples


@settings(derandomize=True, deadline=None)
@given(WORDS, WORDS)
def test_word_errors_are_the_edit_distance(reference, output):
    found = metrics.word_errors(" ".join(reference), ", ".join(output).upper())
    assert found == (edit_distance(reference, output), len(reference))


@settings(derandomize=True, deadline=None)
@given(st.text(max_size=30))
def test_no_text_differs_from_itself(text):
    assert metrics.word_errors(text, f" {text}\n")[0] == 0


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("  It\u2019s 'FIVE' o'clock,\nwell-nigh!", "it's five o'clock well nigh"),
        ("Stra\u00dfe cafe\u0301 \uff17", "strasse caf\u00e9 7"),
        ("नमस्ते, 世界。", "नमस्ते 世界"),
        ("?!", ""),
    ],
)
def test_normalisation(text, normal):
    assert metrics.normalize(text) == normal


def test_metrics_are_pooled_by_token_and_by_word():
    batch, examples = batch_of(
        ("asr", "", "one two three"), ("asr", "", "two"), ("QA", "", "Yes"), ("noise", "", "")
    )
    outputs = {
        "loss": torch.tensor([4.0, 1.0, 0.5, 3.5]),
        "hits": torch.tensor([3, 1, 2, 0]),
        "generated": tokens(["one three", "", "yes", "no"]),
    }
    scores = metrics.summarize_fn(metrics.score_fn(batch, outputs, examples=examples, speller=SPELLER))
    expected = {"loss": 1, "token_accuracy": 6 / 9, "wer": 3 / 5, "exact": 1 / 4, "empty": 1 / 4}
    expected |= {"asr-loss": 5 / 6, "asr-wer": 2 / 4, "asr-exact": 0, "QA-exact": 1, "noise-wer": math.nan}
    assert {name: scores.metrics[name] for name in expected} == pytest.approx(expected, nan_ok=True)
    assert scores.records[1] == {
        **{"id": "a.wav", "task": "asr", "prompt": "<<SpeechHere>>", "reference": "two", "output": ""},
        **{"empty": True, "unfinished": False, "loss": 0.5, "token_accuracy": 0.5, "tokens": 2},
        **{"exact": False, "word_errors": 1, "words": 1},
    }


def test_the_baseline_gives_each_questions_usual_answer():
    _, seen = batch_of(*[("QA", "Big?", "yes")] * 3, ("QA", "Big?", "no"), *[("QA", "Which?", "one two")] * 2)
    usual = baselines.usual_answers([row.utterance for row in seen])
    batch, examples = batch_of(("QA", "Which?", "one"), ("QA", "New?", "yes"), ("new", "", "no"))
    answers = {(task, question): text for task, question, text in usual}
    outputs = baselines.usual_answer_baseline(None, batch, answers=answers, speller=SPELLER)
    records = metrics.score_fn(batch, outputs, examples=examples, speller=SPELLER)["records"]
    assert [(row["output"], row["token_accuracy"]) for row in records] == [
        ("one two", 0.5),
        ("yes", 1),
        ("", 0),
    ]


def test_an_answer_that_spells_the_end_token_does_not_end_there():
    answer, _ = SPELLER.answer("one [EOS] two")
    assert answer.index(SPELLER.end) == len(answer) - 1
