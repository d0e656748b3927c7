import json
import logging
import shutil

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.audio import read_audio
from pipeline.tasks.speech.annotations import Utterance, read_samples
from pipeline.tasks.speech.framing import Framing
from pipeline.tasks.speech.prompts import Prompt, Prompter
from tests.tasks.speech.harness import build, edit_records, examples_of, load, save_llm, tiny_config


def has_note(data, *parts):
    return any(all(part in note for part in parts) for note in data.notes())


def test_splits_and_prompts_are_found_by_convention(demo_root):
    data = load(demo_root)
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 12, "val": 4, "test": 4}
    assert data.test_prompter.choices(data.splits["test"][3]) == [
        Prompt("USER: <Speech>", "</Speech> Which sound comes first?\nASSISTANT:")
    ]


def test_files_as_people_save_them_are_the_same_data(demo_root, root):
    def untidy(records):
        for record in records:
            record.update(path=record["path"].replace("/", "\\").upper(), text=f" {record['text']}\r\n")
            record["text"] = record["text"].replace(" ", "\xa0")
            record.update({"Q": None, "expand_wav": None} | record)
            record["task"] = None if record["task"] == "asr" else record["task"]

    edit_records(root / "valid.json", untidy)
    for path in root.glob("*.json"):
        path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-16")
    (root / "._train.json").write_bytes(b"\0")
    assert load(root).digest() == load(demo_root).digest()


@pytest.mark.parametrize(("name", "old"), [("train.json", "beep"), ("test_prompt.json", "Name")])
def test_other_labels_or_prompts_are_other_data(demo_root, root, name, old):
    (root / name).write_text((root / name).read_text().replace(old, "say"))
    assert load(root).digest() != load(demo_root).digest()


def test_a_carved_validation_split_shares_no_path_with_train(root):
    (root / "valid.json").unlink()
    edit_records(root / "train.json", lambda records: records.extend(records[:]))
    data = load(root, data__val_fraction=0.25)
    train, val = ({one.id for one in data.splits[name]} for name in ("train", "val"))
    assert (len(train), len(val), train & val) == (9, 3, set())
    assert has_note(data, "carved", ": 6")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": "train/none.wav"}, r"none\.wav does not exist"),
        ({"path": "empty.wav"}, r"empty\.wav is empty"),
        ({"path": "train.json"}, "cannot be read as sound"),
        ({"path": "train"}, "is not a file"),
        ({"path": "x" * 5000}, "cannot be opened|does not exist"),
        ({"path": " "}, "'path' is empty"),
        ({"expand_wav": ["train/none.wav"]}, r"none\.wav does not exist"),
        ({"expand_wav": {"a": 1}}, "'expand_wav' should be a list"),
        ({"text": None}, "'text' should be some text"),
        ({"Q": ["a"]}, "'Q' should be some text"),
        ({"task": "cuont"}, "the task 'cuont' has no prompt. Did you mean count.*data.train_prompts"),
    ],
)
def test_a_bad_record_is_named(root, change, message):
    (root / "empty.wav").touch()
    edit_records(root / "train.json", lambda records: records[4].update(change))
    with pytest.raises(InputError, match=rf"train\.json, record 5: .*({message})"):
        load(root)


def test_several_faults_are_reported_at_once(root):
    shutil.rmtree(root / "train")
    with pytest.raises(InputError, match=r"(?s)record 1:.*record 5:.*more faults") as caught:
        load(root)
    assert len(str(caught.value).splitlines()) == 6


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.json", {"annotation": []}, "no records"),
        ("train.json", {"annotations": []}, "'annotation' is missing"),
        ("train.json", {"annotation": ["a.wav"]}, "record 1: the record should be a JSON object"),
        ("train.json", {"annotation": [{"path": "train/0000.wav"}]}, "record 1: 'text' is missing"),
        ("train_prompt.json", ["<SpeechHere>"], "should be a JSON object"),
        ("train_prompt.json", {}, "no prompts"),
        ("train_prompt.json", {"asr": ["Listen."]}, "no prompt of 'asr' has <SpeechHere>"),
        ("test_prompt.json", {"asr": "<SpeechHere><SpeechHere>"}, "more than once"),
    ],
)
def test_a_bad_file_is_named(root, name, content, message):
    (root / name).write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(root)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__train_prompts": "train_promt.json"}, "Did you mean train_prompt.json"),
        ({"data__template": "USER:"}, "data.template"),
        ({"data__max_seconds": 31.0}, "data.max_seconds"),
        ({"model__stride_seconds": 1.0}, "would skip"),
        ({"model__qformer_heads": 5}, "multiple"),
        ({"model__lora_targets": ("query",)}, "no linear layer called query. Choose among .*q_proj"),
        ({"model__freeze_llm": False, "model__llm_dtype": "float16"}, "llm_dtype=float32"),
        ({"model__audio_encoder": "tiny-random", "model__freeze_audio_encoder": False}, "compile=off"),
        ({"model__llm": "./nowhere"}, "model.llm='./nowhere' is not a folder"),
        ({"monitor__metric": "asr-wer", "monitor__decode": False}, "monitor.decode=True"),
        ({"predict__temperature": 0.5}, "predict.sample=True"),
        ({"predict__length_penalty": 2.0}, "predict.beams"),
        ({"predict__max_new_tokens": 5000}, r"valid\.json, record \d: .* has room for 2,048"),
    ],
)
def test_a_bad_setting_is_named(demo_root, changes, message):
    with pytest.raises(InputError, match=message):
        build(demo_root, **changes)


def test_a_model_of_the_wrong_kind_is_named(demo_root, tmp_path):
    llm = save_llm(tmp_path)
    with pytest.raises(InputError, match=r"model\.whisper=.* is not a Whisper model"):
        build(demo_root, model__whisper=llm)
    with pytest.raises(InputError, match=r"model\.audio_encoder="):
        build(demo_root, model__audio_encoder=llm)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match=r"lacks weights .* model\.layers\.1"):
        build(demo_root, model__llm=llm)


def test_missing_prompts_get_a_warning(root, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pipeline"), "propagate", True)
    (root / "test_prompt.json").unlink()
    data = load(root)
    assert "no test prompt (config.data.test_prompts) for asr, count, QA" in caplog.text
    assert data.test_prompter.table["asr"] == data.train_prompter.table["asr"][:1]
    (root / "train_prompt.json").unlink()
    load(root, data__train_prompts="none")
    assert "no prompt file" not in caplog.text
    data = load(root)
    assert "no prompt file" in caplog.text
    assert data.train_prompter.choices(data.splits["train"][3]) == [Prompt("", "")]
    assert has_note(data, "Q is unused", ": 5")


def test_what_is_dropped_or_cut_is_counted(root):
    prompts = json.loads((root / "train_prompt.json").read_text())
    (root / "train_prompt.json").write_text(json.dumps(prompts | {"count": [*prompts["count"], "No mark."]}))
    edit_records(root / "train.json", lambda records: records[0].update(text="hum beep hiss hum", q="Why?"))
    task = build(root, data__max_seconds=3.0, data__max_answer_tokens=4)
    for note in (
        "Prompts dropped for lack of <SpeechHere>: 1 (e.g. count)",
        "Fields that are not read: 1 (e.g. 'q')",
        "Clips of train cut to config.data.max_seconds=3: 1 (e.g. train/0002.wav of",
        "Answers of train cut to config.data.max_answer_tokens=4: 1 (e.g. train/0000.wav)",
    ):
        assert any(line.startswith(note) for line in task.notes), task.notes
    first, long = examples_of(task, [0, 2])
    assert [task.assets["tokens"][token] for token in first.answer] == ["hum", "beep", "hiss", "[EOS]"]
    assert long.wave[47_000:48_000].any()
    assert not long.wave[48_000:].any()


def test_training_draws_every_prompt_and_evaluation_none(demo_root):
    task = build(demo_root)
    torch.manual_seed(0)
    assert [len({task.splits[name][0].prompt for _ in range(20)}) for name in ("train", "val")] == [2, 1]


def test_a_question_is_only_text():
    question = "Is {} or <SpeechHere> said?"
    prompter = Prompter("U: {} A:", {"QA": ["{} <SpeechHere>!"]})
    utterance = Utterance(("a",), (), 0, "", "QA", question)
    assert prompter.choices(utterance) == [Prompt(f"U: {question} ", "! A:")]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    clips=st.lists(
        st.tuples(st.sampled_from([8000, 16000, 22050]), st.integers(1, 3000)), min_size=1, max_size=4
    ),
    limit=st.integers(1, 12_000),
)
def test_clips_are_resampled_joined_and_then_cut(tmp_path_factory, clips, limit):
    files = tuple(tmp_path_factory.getbasetemp() / f"part{index}.wav" for index in range(len(clips)))
    for file, (rate, frames) in zip(files, clips, strict=True):
        soundfile.write(file, np.random.RandomState(frames).uniform(-0.5, 0.5, frames), rate)
    whole = np.concatenate([np.r_[read_audio(file, 16000), np.zeros(1600)] for file in files])[:-1600]
    np.testing.assert_allclose(read_samples(Utterance((), files, 0, ""), limit), whole[:limit], atol=1e-5)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 100), st.integers(1, 100), st.integers(1, 28 * 16000))
def test_windows_cover_all_the_sound_and_little_else(first, second, samples):
    framing = Framing(max(first, second), min(first, second), 1, 1, 30 * 16000)
    frames = framing.frames(samples)
    assert (framing.tokens(frames) - 1) * framing.stride + framing.window == frames
    assert frames * 320 >= samples
    assert frames == framing.window or (frames - framing.stride) * 320 < samples


def test_thirty_seconds_give_the_published_88_windows(demo_root):
    framing = Framing.of(tiny_config(demo_root, "full", data__min_seconds=30.0))
    assert (framing.window, framing.frames(1), framing.tokens(framing.frames(1))) == (17, 1500, 88)


class TestOtherData:
    @pytest.fixture
    def ask(self, demo_root):
        assets = build(demo_root).assets

        def ask(path, mode="predict", split="", **changes):
            data = load(demo_root, Request(mode, assets, path, split), **changes)
            [utterances] = data.splits.values()
            return [(one.id, one.task, data.test_prompter.choices(one)[0].after) for one in utterances]

        return ask

    def test_a_file_a_folder_or_annotations(self, ask, root):
        (root / "test" / "._0000.wav").touch()
        (root / "test" / "0003.wav").rename(root / "test" / "0003.WAV")
        edit_records(root / "test.json", lambda records: [record.pop("text") for record in records])
        names = "</Speech> Name the sounds in order.\nASSISTANT:"
        assert ask(root / "test" / "0001.wav") == [("0001.wav", "asr", names)]
        assert [row[0] for row in ask(root / "test")] == ["0000.wav", "0001.wav", "0002.wav", "0003.WAV"]
        assert [row[1] for row in ask(root / "test.json")] == ["asr", "count", "asr", "QA"]

    def test_a_task_or_a_free_prompt(self, ask, root):
        assert {row[1] for row in ask(root / "test.json", predict__task="count")} == {"count"}
        assert ask(root / "test", predict__prompt="Loud?")[0][1:] == ("prompt", "</Speech> Loud?\nASSISTANT:")
        assert ask(root / "test", predict__prompt="Hear <SpeechHere>.")[0][2] == ".\nASSISTANT:"
        with pytest.raises(InputError, match=r"predict\.prompt: .* not UTF-8"):
            ask(root / "test", predict__prompt="caf\udce9")
        for task, message in {"cont": "Did you mean count", "QA": "needs a question"}.items():
            with pytest.raises(InputError, match=message):
                ask(root / "test", predict__task=task)

    def test_data_of_the_wrong_kind(self, ask, demo_root, tmp_path):
        with pytest.raises(InputError, match="has no sound files"):
            ask(tmp_path)
        with pytest.raises(InputError, match="use --mode=predict"):
            ask(demo_root / "test" / "0000.wav", "eval", "all")

    def test_the_runs_prompts_hold_unless_others_are_named(self, ask, root):
        (root / "test_prompt.json").write_text('{"asr": "<SpeechHere> New."}')
        assert "Name the sounds" in ask(root, "eval", "test")[0][2]
        assert "New." in ask(root, "eval", "test", data__test_prompts="test_prompt.json")[0][2]
        assert len(ask(root, "eval", "all")) == 20


@pytest.mark.realdata
def test_real_edge_cases_and_sentences(shared):
    root = shared / "data" / "speech"
    task = build(root, data__train="edge_cases.json", data__val="sentences.json", data__test="none")
    stereo, floats, mixed, long = examples_of(task, range(4))
    for example, source in ((stereo, "LJ001-0002"), (floats, "LJ001-0008")):
        samples = read_audio(next((root / "sentences").glob(f"{source}.*")), 16000)
        assert np.corrcoef(samples, example.wave[: len(samples)])[0, 1] > 0.98
    assert floats.utterance.task == "asr"
    assert len(read_samples(mixed.utterance, 10**6)) / 16000 == pytest.approx(14.19, abs=0.01)
    assert (len(long.wave), long.audio_tokens) == (30 * 16000, 88)
    cuts = [note for note in task.notes if "cut to" in note]
    assert cuts == [
        "Clips of train cut to config.data.max_seconds=30: 1 (e.g. sentences/LJ001-0001.flac of 34.87 s)"
    ]
    lengths = [len(read_samples(one, 10**6)) / 16000 for one in task.splits["val"].utterances]
    assert (len(lengths), sum(lengths)) == (17, pytest.approx(118.1, abs=0.1))


@pytest.mark.realdata
def test_real_multitask_files(shared):
    root = shared / "data" / "speech"
    with pytest.raises(InputError, match="look like the test split"):
        load(root)
    names = {"train": "train", "val": "valid", "test": "test"}
    data = load(root, **{f"data__{key}": f"multitask_{name}.json" for key, name in names.items()})
    assert has_note(data, "train: 800 record(s)", "asr 400, QA 200, speaker_verification 200")
    assert not has_note(data, "also trained on")
