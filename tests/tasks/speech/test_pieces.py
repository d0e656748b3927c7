"""Long recordings in prediction."""

import json

import numpy as np
import pytest
import soundfile

import pipeline
from pipeline.core.task import Request
from pipeline.tasks.speech.annotations import read_samples
from pipeline.tasks.speech.framing import RATE
from pipeline.tasks.speech.pieces import Joiner
from tests.tasks.harness import changed
from tests.tasks.speech.harness import load, tiny_config

LIMITS = {"data__max_seconds": 3.0, "predict__piece_seconds": 2.0}


def write_bursts(path, count, rate=RATE):
    """Noise for 0.6 s, and then a pause of 0.3 s, `count` times."""
    loud = np.arange(round(0.9 * rate) * count) % round(0.9 * rate) < 0.6 * rate
    soundfile.write(path, loud * np.random.RandomState(0).uniform(-0.5, 0.5, len(loud)), rate)
    return path


def pieces_of(root, data, **changes):
    assets = {"prompts": {"train": {}, "test": {}, "test_file": ""}}
    return load(root, Request("predict", assets, data), **LIMITS | changes).splits["predict"]


def test_the_pieces_hold_every_sample_once_and_end_in_pauses(demo_root, tmp_path):
    path = write_bursts(tmp_path / "long.wav", 11)
    sounds = [read_samples(piece, 10**9) for piece in pieces_of(demo_root, path)]
    assert np.array_equal(np.concatenate(sounds), soundfile.read(path, dtype="float32")[0])
    assert all(RATE // 2 <= len(sound) <= 2 * RATE and not sound[-1000:].any() for sound in sounds)


@pytest.mark.parametrize("name", ["long.flac", "long.mp3", "long.ogg"])
def test_a_stretch_of_a_file_and_appended_files_are_split_too(demo_root, tmp_path, name):
    write_bursts(tmp_path / name, 9, rate=22_050)
    record = {"audio_filepath": name, "offset": 1.0, "duration": 4.0, "expand_wav": [name]}
    (tmp_path / "clips.jsonl").write_text(json.dumps(record))
    pieces = pieces_of(demo_root, tmp_path / "clips.jsonl")
    assert pieces[0].part.start == 1
    assert sum(len(read_samples(one, 10**9)) for one in pieces) / RATE == pytest.approx(4 + 8.1, abs=0.1)
    assert pieces[-1].piece.start + pieces[-1].samples / RATE == pytest.approx(4 + 0.1 + 8.1, abs=0.1)


def test_a_recording_has_one_entry_with_what_each_piece_says_alone(demo_root, tmp_path):
    config = tiny_config(demo_root, train__steps=1, predict__pictures=0, data__eval_batch_size=3, **LIMITS)
    pipeline.train(config, tmp_path / "run")
    (tmp_path / "sounds").mkdir()
    for name, count in (("a", 8), ("b", 2), ("c", 5)):
        write_bursts(tmp_path / "sounds" / f"{name}.wav", count)

    def predict(data, **changes):
        opened = changed(pipeline.stored_config(tmp_path / "run"), changes)
        return json.loads(pipeline.predict(opened, tmp_path / "run", data).read_text())

    entries = predict(tmp_path / "sounds")
    assert [(one["id"], one["seconds"], one["cut"], "pieces" in one) for one in entries] == [
        ("a.wav", 7.2, False, True),
        ("b.wav", 1.8, False, False),
        ("c.wav", 4.5, False, True),
    ]
    (tmp_path / "pieces").mkdir()
    for number, piece in enumerate(pieces_of(demo_root, tmp_path / "sounds" / "a.wav")):
        soundfile.write(tmp_path / "pieces" / f"{number}.wav", read_samples(piece, 10**9), RATE, "FLOAT")
    alone = [one["output"] for one in predict(tmp_path / "pieces")]
    assert [piece["output"] for piece in entries[0]["pieces"]] == alone
    assert entries[0]["output"] == " ".join(alone)
    for changes in ({"predict__piece_seconds": 0.0}, {"predict__task": "count"}):
        assert [one["cut"] for one in predict(tmp_path / "sounds", **changes)] == [True, False, True]


def test_a_piece_whose_draft_is_empty_adds_no_words():
    join, entries = Joiner(), []
    for start, (draft, output) in enumerate([("one", "one"), ("", "made up"), ("to", "two")]):
        said = {"draft": draft, "output": output, "unfinished": False, "offset": start, "seconds": 1}
        entries += join({**said, "piece": {"start": start, "is_last": start == 2}})
    assert [(entry["output"], entry["seconds"], len(entry["pieces"])) for entry in entries] == [
        ("one two", 3, 3)
    ]
