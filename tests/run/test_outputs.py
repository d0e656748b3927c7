"""What a task may add to a run's outputs: records, media, entries, files and previews."""

import dataclasses
import json

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline
from pipeline.run.modes.check import check
from pipeline.run.modes.evaluate import evaluate
from pipeline.run.modes.predict import predict
from tests import toy
from tests.runs import column, configured


def toy_with(settings=None, **fields):
    config = configured(settings or {})
    config.task = lambda config, request: dataclasses.replace(toy.build_task(config, request), **fields)
    return config


def test_validations_in_training_are_quick_and_the_final_scores_are_not(tmp_path):
    config = toy_with(
        eval_fn=lambda model, batch: batch["y"] * 0 + 2,
        quick_eval_fn=lambda model, batch: batch["y"] * 0 + 1,
        score_fn=lambda batch, outputs: {"effort": outputs},
        baselines={},
    )
    assert pipeline.train(config, tmp_path)["val"]["effort"] == 2
    assert set(column(tmp_path, "val", "effort")) == {1}
    assert evaluate(config, tmp_path)["val"]["effort"] == 2


def test_records_are_written_for_each_split_in_order(tmp_path):
    config = toy_with(
        {"toy.val_splits": ("val/a b",)},
        score_fn=lambda batch, outputs: {"ids": batch["index"].tolist()},
        summarize_fn=lambda totals: pipeline.Scores({}, records=[{"id": i} for i in totals["ids"]]),
    )
    pipeline.train(config, tmp_path)
    for name, count in {"val_a_b": 21, "test": 20}.items():
        lines = (tmp_path / f"records/{name}.jsonl").read_text().splitlines()
        assert list(map(json.loads, lines)) == [{"id": i} for i in range(count)]


def test_text_and_sound_reach_tensorboard(tmp_path):
    config = toy_with(
        {"log.tensorboard": True, "log.pictures": 1},
        draw_fn=None,
        show_fn=lambda example, record: {"said": record["id"], "heard": pipeline.Audio(np.zeros(80), 8000)},
    )
    pipeline.train(config, tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    sound = events.Audio("predictions/0/heard")[-1]
    assert (sound.sample_rate, sound.length_frames) == (8000, 80)
    assert events.Tensors("predictions/0/said/text_summary")[-1].tensor_proto.string_val == [b"../0"]


def test_a_record_becomes_any_number_of_entries_and_files(tmp_path):
    config = toy_with(
        entries_fn=lambda record: [{"of": record["id"]}] * (int(record["id"][3:]) % 3),
        files_fn=lambda record: {f"{record['id']}.bin": lambda path: path.write_bytes(b"\0")},
    )
    pipeline.train(config, tmp_path)
    entries = json.loads(predict(config, tmp_path, tmp_path).read_text())
    assert entries == [{"of": f"../{i}"} for i in range(11) for _ in range(i % 3)]
    assert [path.read_bytes() for path in (tmp_path / "predictions/files").iterdir()] == [b"\0"] * 11


def test_check_hands_the_training_examples_to_the_preview(tmp_path):
    def preview(examples, folder):
        (folder / "seen.json").write_text(json.dumps([example["index"] for example in examples]))

    check(toy_with(preview_fn=preview), tmp_path / "out")
    assert json.loads((tmp_path / "out/seen.json").read_text()) == list(range(50))
