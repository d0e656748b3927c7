"""Drafts: who makes them, how they reach the language model, and how a run keeps them."""

import copy
import json
import shutil

import pytest
import torch
import transformers

import pipeline
from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.run.modes.check import check
from pipeline.tasks.speech import classifier, ctc, demo, metrics
from pipeline.tasks.speech.annotations import Utterance, read_samples
from pipeline.tasks.speech.draft_plan import SOURCES, DraftPlan
from tests.helpers import assert_close, assert_same
from tests.runs import last_tensors
from tests.tasks.harness import changed
from tests.tasks.speech.harness import (
    batch_of,
    build,
    edit_records,
    examples_of,
    save_whisper,
    started,
    tiny_config,
)

ROWS = [0, 1, 2, 3]  # asr, count, asr and QA.


def records(task, texts, question=""):
    return [Utterance(("a.wav",), (), 1, "", task, question, text) for text in texts]


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    """Data in which `asr` has a closed set of words, `count` one of answers, and `QA` neither."""
    folder = tmp_path_factory.mktemp("drafts")
    demo.write_splits(folder / "data", clips=120)
    edit_records(folder / "data" / "train.json", lambda rows: rows.__delitem__(slice(7, None, 4)))
    for name in ("valid", "test"):
        edit_records(folder / "data" / f"{name}.json", lambda rows: rows.__delitem__(slice(4, None)))
    settings = {
        "model__whisper": save_whisper(folder / "whisper", speaks=True),
        "model__drafts": SOURCES,
        "model__ctc_steps": 40,
        "data__cache_dir": str(folder / "cache"),
    }
    return folder / "data", settings


@pytest.fixture(scope="module")
def run(setup, tmp_path_factory):
    root, settings = setup
    config = tiny_config(root, train__steps=3, optim__horizon=3, model__dropout=0.1, **settings)
    workdir = tmp_path_factory.mktemp("run")
    pipeline.train(config, workdir)
    return config, workdir


def test_each_question_gets_the_first_source_that_suits_its_answers():
    train = [
        *records("asr", ["one two", "two one one"] * 10),
        *records("QA", ["yes", "no"] * 10, "Loud?"),
        *records("QA", [f"speaker {n}" for n in range(20)], "Who?"),
    ]

    def sources(allowed, train=train):
        plan = DraftPlan.of(train, allowed)
        return [plan.source(*asked) for asked in (("asr", ""), ("QA", "Loud?"), ("QA", "Who?"))]

    assert sources(SOURCES) == ["ctc", "classifier", "transcript"]
    assert sources(["classifier"]) == ["classifier", "classifier", ""]
    assert sources(["ctc", "transcript"]) == ["ctc", "transcript", "transcript"]
    assert sources(SOURCES, [*train, *records("asr", ["some rare words"])])[0] == "classifier"
    assert sources(SOURCES, [*train, *records("asr", ["some rare", "words"])])[0] == "transcript"


@pytest.mark.parametrize(
    ("text", "expected"), [("it's so", "don't go"), ("IT'S SO", "DON'T GO"), ("It's so.", "Don't go!")]
)
def test_a_transcript_is_written_as_the_answers_are(text, expected):
    assert DraftPlan.of(records("asr", [text]), SOURCES).restyle("Don't go!") == expected


def test_the_classifier_is_the_ridge_regression_that_does_best_on_records_left_out():
    generator = torch.Generator().manual_seed(0)
    choices = torch.arange(18) % 3
    features = 3 * torch.randn(18, 8, generator=generator) + 2 * choices[:, None]
    x, y = (
        (features - features.mean(0)).double() / features.std(0, correction=0),
        torch.eye(3)[choices].double(),
    )

    def ridge(seen, penalty):
        centred = x - x[seen].mean(0)
        gram = centred[seen].T @ centred[seen] + 8 * penalty * torch.eye(8)
        return centred @ torch.linalg.solve(gram, centred[seen].T @ y[seen]) + y[seen].mean(0)

    def left_out(penalty):
        return torch.stack([ridge(torch.arange(18) != row, penalty)[row] for row in range(18)])

    best = min(classifier.PENALTIES, key=lambda penalty: (left_out(penalty) - y).square().sum())
    head = classifier.Classifier(4, answers=5)
    accuracy = head.fit([1, 2, 4], features, choices)
    assert_close(head(features)[:, [1, 2, 4]].double(), ridge(torch.arange(18), best), atol=1e-5)
    assert accuracy == pytest.approx((left_out(best).argmax(1) == choices).double().mean().item())


def test_the_ctc_head_hears_a_padded_clip_as_it_does_alone():
    torch.manual_seed(0)
    head, clips = ctc.CtcHead(6, words=3).eval(), [torch.randn(23, 6), torch.randn(50, 6)]
    scores, lengths = head(clips)
    assert_close(scores[0, : lengths[0]], head(clips[:1])[0][0], atol=1e-5)


def test_the_heads_draft_unseen_clips_and_whisper_the_rest(setup):
    root, settings = setup
    state = started(build(root, **settings))
    examples, drafts = examples_of(state.task, ROWS, "val"), batch_of(state, ROWS, "val")["drafts"]
    assert drafts[:3] == [example.utterance.text for example in examples[:3]]

    name, wave = settings["model__whisper"], read_samples(examples[3].utterance, 480_000)
    mel = transformers.WhisperFeatureExtractor()(
        wave, sampling_rate=16000, return_tensors="pt"
    ).input_features
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained(name).generate(
        mel, max_new_tokens=8
    )
    said = transformers.AutoTokenizer.from_pretrained(name).decode(tokens[0], skip_special_tokens=True)
    assert len(said.split()) == 8
    assert drafts[3].startswith(said)


def test_a_draft_follows_the_audio_and_leaves_the_answer_in_its_place(setup):
    root, settings = setup
    state = started(build(root, **settings))
    batch, words = batch_of(state, ROWS, "val"), state.task.assets["tokens"]
    for row, example in enumerate(examples_of(state.task, ROWS, "val")):
        draft = [words.index(word) for word in batch["drafts"][row].split()]
        expected = [*draft, *example.after, *example.answer[:-1]]
        start = len(example.before) + example.audio_tokens
        assert batch["tokens"][row, start : start + len(expected)].tolist() == expected
        assert batch["prompt_length"][row] == example.prompt_length + len(draft)


def test_drafted_batches_keep_to_one_graph_and_change_no_gradient(setup):
    root, settings = setup
    state = started(build(root, compile="on", **settings))
    step = pipeline.jit(pipeline.train_step, backend="fx")
    for rows in ([0, 1], [2, 5]):
        traced, _ = step(state, batch_of(state, rows, bucketed=True))
        singles = pipeline.MicroBatches(batch_of(state, [row]) for row in rows)
        assert_close(traced.params, pipeline.train_step(state, singles)[0].params, atol=1e-5)
    assert (step.num_graphs, step.fallback) == (1, None)


def test_whisper_alone_is_scored_on_recognition_only(run):
    found = json.loads((run[1] / "report.json").read_text())["baselines"]["test"]
    assert found["Whisper alone"]["asr-wer"] > 1  # A random decoder that may not stop.
    assert (found["Whisper alone"]["count-exact"], found["Whisper alone"]["wer"]) == (None, None)
    rows = [json.loads(line) for line in (run[1] / "records" / "test.jsonl").read_text().splitlines()]
    errors = [metrics.word_errors(row["reference"], row["draft"]) for row in rows]
    assert found["draft alone"]["wer"] == pytest.approx(sum(e for e, _ in errors) / sum(n for _, n in errors))


def test_a_run_drafts_with_its_stored_heads_and_follows_a_free_prompt(run, tmp_path):
    config, workdir = run
    data = shutil.copytree(config.data.root, tmp_path / "data") / "test.json"
    rows = [json.loads(line) for line in (workdir / "records" / "test.jsonl").read_text().splitlines()]

    def drafts(**changes):
        opened = changed(pipeline.stored_config(workdir), {"data__cache_gb": 0.0, "predict__pictures": 1})
        path = pipeline.predict(changed(opened, changes), workdir, data, output=tmp_path)
        return [record["draft"] for record in json.loads(path.read_text())]

    assert drafts() == [row["draft"] for row in rows]
    assert set(drafts(predict__prompt="Count the sounds.")) <= {"one", "two", "three"}
    assert drafts(predict__prompt="Well?")[0] == rows[0]["draft"]
    with pytest.raises(InputError, match=r"trained with config\.model\.drafts=\('classifier', 'ctc', 'tr"):
        drafts(model__drafts=("ctc",))


def test_resuming_is_exact_without_the_cache(run, tmp_path):
    config, workdir = run
    for changes in ({"train__steps": 1}, {"data__cache_gb": 0.0}):
        pipeline.train(changed(copy.deepcopy(config), changes), tmp_path, val_only=True)
    assert_same(last_tensors(tmp_path), last_tensors(workdir))


def test_a_warm_start_on_other_words_keeps_the_heads_of_its_own_data(run, setup, tmp_path):
    root, settings = shutil.copytree(setup[0], tmp_path / "data"), setup[1] | {"model__ctc_steps": 1}
    (root / "train.json").write_text((root / "train.json").read_text().replace("hum", "drone"))
    task = build(root, **settings)
    fitted = {name: weight.clone() for name, weight in task.model.heads.state_dict().items()}
    assert "heads.ctc.output.weight" in pipeline.load_weights(task, run[1]).recounted
    assert_same(dict(task.model.heads.state_dict()), fitted)


def test_check_estimates_a_step_without_fitting(setup, tmp_path, caplog, capsys, monkeypatch):
    monkeypatch.delattr(ctc.CtcHead, "fit")
    check(tiny_config(setup[0], **setup[1] | {"data__cache_dir": str(tmp_path)}), tmp_path)
    assert "1 in the first" in caplog.text + "".join(capsys.readouterr())


def test_drafts_that_whisper_cannot_make_are_left_out_with_a_note(setup, tmp_path):
    root, settings = setup
    for whisper, sources, note in (
        (save_whisper(tmp_path), ["classifier", "ctc"], "No draft is Whisper's transcript"),
        ("tiny-random", None, "No answer is drafted"),
    ):
        changes = settings | {"model__whisper": whisper, "model__ctc_steps": 1}
        task = build(root, **changes)
        assert task.assets.get("drafts", {}).get("sources") == sources
        assert "Whisper alone" not in task.baselines
        assert any(line.startswith(note) for line in task.notes)
        assert build(root, Request("eval", task.assets), **changes).assets == task.assets


def test_an_unknown_source_or_language_is_named_before_training(setup):
    for changes, message in (
        ({"model__language": "english"}, r"config\.model\.language='english' is not among"),
        ({"model__drafts": ("ctx",)}, r"config\.model\.drafts must be a list of any of ctc"),
    ):
        with pytest.raises(InputError, match=message):
            build(setup[0], Request("check"), **setup[1] | changes)
