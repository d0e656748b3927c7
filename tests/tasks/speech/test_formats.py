import json

import numpy as np
import pytest
import soundfile

from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.tasks.speech.annotations import read_samples
from pipeline.tasks.speech.prompts import DEFAULT_PROMPTS
from tests.damage import assert_damage_is_handled
from tests.tasks.speech.harness import load, tiny_config
from tests.tasks.speech.writers import (
    RATE,
    WRITERS,
    lhotse_pair,
    write_clips,
    write_lines,
    write_metadata,
    write_salmonn,
)


def texts(data):
    return {name: [one.text for one in members] for name, members in data.splits.items()}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_the_same_data_as_salmonns_with_the_default_prompts(tmp_path, name):
    write_salmonn(tmp_path / "ours")
    (tmp_path / "ours/train_prompt.json").write_text(json.dumps(DEFAULT_PROMPTS))
    root = tmp_path / "écoutes [1]"
    WRITERS[name](root)
    assert load(root).digest() == load(tmp_path / "ours").digest()
    assert len(load(root, Request("eval", None, root, "all")).splits["all"]) == 4
    assert not load(root, data__train_prompts="none").train_prompter.table


@pytest.mark.parametrize(
    "name", ["nemo", "lhotse cuts", "lhotse supervisions", "common voice", "librispeech"]
)
def test_any_damage_gives_a_result_or_our_own_error(tmp_path, name):
    WRITERS[name](tmp_path)
    assert_damage_is_handled(tiny_config(tmp_path, compile="off"), tmp_path)


def test_offsets_and_channels_choose_the_sound(tmp_path):
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, (3 * RATE, 2)).astype(np.float32)
    (tmp_path / "wav").mkdir()
    soundfile.write(tmp_path / "wav/talk0.wav", sound, RATE, "FLOAT")
    record = {"audio_filepath": "wav/talk0.wav", "offset": 0.5, "duration": 1.25, "text": "hum"}
    write_lines(tmp_path / "train.jsonl", [record])
    recording, supervision = lhotse_pair("talk0", "beep")
    recording["sources"][0]["channels"] = [0, 1]
    supervision |= {"start": 0.25, "duration": 0.5, "channel": 1}
    write_lines(
        tmp_path / "cuts_dev.jsonl", [{"start": 2, "supervisions": [supervision], "recording": recording}]
    )
    data = load(tmp_path)
    for [one], wanted in zip(
        data.splits.values(), (sound[8000:28_000, 0], sound[36_000:44_000, 1]), strict=True
    ):
        np.testing.assert_array_equal(read_samples(one, 10**6), wanted)
        assert one.samples == len(wanted)
    assert "Records of val whose sound is also trained on: 1 (e.g. wav/talk0.wav)" in data.notes()
    write_lines(tmp_path / "train.jsonl", [record | {"offset": 2.5}])
    with pytest.raises(InputError, match=r"line 1: it runs from 2\.5 to 3\.75 s, but .* has 3\.00 s"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"sources": [{"type": "command", "channels": [0], "source": "sox a.wav -"}]},
            "'command' is not read",
        ),
        ({"transforms": [{"name": "Speed"}]}, "the transform Speed is not applied"),
    ],
)
def test_what_lhotse_would_compute_is_refused(tmp_path, change, message):
    recording, supervision = lhotse_pair("a0", "hum")
    write_lines(
        tmp_path / "train.jsonl",
        [{"start": 0, "supervisions": [supervision], "recording": recording | change}],
    )
    with pytest.raises(InputError, match=f"train.jsonl, line 1: .*{message}"):
        load(tmp_path)


def test_a_table_may_have_line_breaks_and_name_its_text(tmp_path):
    write_clips(tmp_path, ["a0", "a1"])
    write_metadata(tmp_path / "metadata.csv", [("a0.wav", "one\ntwo, three"), ("a1.wav", "four")])
    assert texts(load(tmp_path, data__val="none")) == {"train": ["one\ntwo, three", "four"]}
    (tmp_path / "metadata.csv").write_text("Sounds\nCategory;File Name\nrain;a0.WAV\n")
    with pytest.raises(
        InputError, match=r"(?s)no speech annotations.*train\.json.*metadata\.csv.*trans\.txt"
    ):
        load(tmp_path)
    assert texts(load(tmp_path, data__val="none", data__text_field="category")) == {"train": ["rain"]}


def test_files_of_unknown_role_train_only_when_they_are_named(tmp_path):
    write_clips(tmp_path, ["a0", "a1"])
    for name, text in (("day", "hum"), ("night", "beep")):
        write_metadata(tmp_path / f"{name}.csv", [("a0.wav", text)])
    with pytest.raises(InputError, match=r"(?s)config\.data\.train.*day\.csv, night\.csv"):
        load(tmp_path)
    data = load(tmp_path, data__train="day.csv,night.csv", data__val="none")
    assert texts(data) == {"train": ["hum", "beep"]}
    assert "Records of train that are listed before with different labels: 1 (e.g. a0.wav)" in data.notes()


def test_no_other_table_stands_in_for_a_training_table_without_texts(tmp_path):
    write_clips(tmp_path, ["a0"])
    write_metadata(tmp_path / "other.csv", [("a0.wav", "hum")])
    (tmp_path / "train.csv").write_text("path,words\na0.wav,beep")
    with pytest.raises(InputError, match=r"config\.data\.text_field.*train\.csv"):
        load(tmp_path)


@pytest.mark.realdata
def test_librispeechs_folders_hold_what_the_annotation_files_do(shared):
    def contents(**changes):
        splits = load(shared / "data/speech/librispeech", **changes).splits
        return sorted((one.id, one.samples, one.text) for part in splits.values() for one in part)

    assert contents(data__format="librispeech") == [(*one[:2], one[2].upper()) for one in contents()]
