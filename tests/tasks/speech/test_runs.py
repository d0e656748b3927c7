"""The task on the real loop."""

import copy
import json
import shutil

import pytest
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline
from pipeline.core.errors import InputError
from pipeline.run.modes.check import check
from pipeline.run.modes.evaluate import evaluate
from pipeline.run.modes.predict import predict
from pipeline.tasks.speech import demo
from tests.helpers import assert_same
from tests.runs import last_tensors, rows
from tests.tasks.speech.harness import edit_records, save_llm, save_whisper, tiny_config


def read_records(folder, split):
    return [json.loads(line) for line in (folder / "records" / f"{split}.jsonl").read_text().splitlines()]


def changed(config, **changes):
    config = copy.deepcopy(config)
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in changes.items()})
    return config


def answers(config, workdir, data, output, **changes):
    path = predict(changed(config, predict__pictures=0, **changes), workdir, data, output=output)
    return [record["output"] for record in json.loads(path.read_text())]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A short run's config, folder and results, on base models in folders. Its training data is gone."""
    folder = tmp_path_factory.mktemp("run")
    demo.write_splits(folder / "data", clips=32)
    config = tiny_config(folder / "data", train__steps=6, train__eval_every=3, monitor__decode=False)
    config.model.update(whisper=save_whisper(folder / "whisper"), llm=save_llm(folder / "llm"), dropout=0.3)
    config.data.cache_dir = str(folder / "cache")
    config.log.update(tensorboard=True, pictures=1)
    results = pipeline.train(config, folder / "run")
    (folder / "data").rename(folder / "moved")
    return config, folder / "run", results


def test_each_example_has_a_record_and_only_the_final_scores_decode(run):
    _, workdir, results = run
    records = read_records(workdir, "test")
    assert [(record["id"], record["task"]) for record in records[2:]] == [
        ("test/0002.wav", "asr"),
        ("test/0003.wav", "QA"),
    ]
    total = sum(record["loss"] * record["tokens"] for record in records)
    assert results["test"]["loss"] == pytest.approx(total / sum(record["tokens"] for record in records))
    assert {"wer", "exact", "count-exact"} <= results["val"].keys() - rows(workdir, "val")[0].keys()


def test_tensorboard_gets_sound_and_text(run):
    tags = EventAccumulator(str(run[1] / "tensorboard")).Reload().Tags()
    assert tags["audio"] == ["predictions/0/audio"]
    assert "predictions/0/text/text_summary" in tags["tensors"]


def test_eval_and_predict_repeat_the_runs_answers_at_any_batch_size(run, tmp_path):
    config, workdir, results = run
    data = demo.write_demo(changed(config, data__demo_size=32), tmp_path / "data")
    scores = evaluate(
        changed(config, data__eval_batch_size=1), workdir, data=data, split="all", output=tmp_path
    )
    assert scores["all"] == pytest.approx(results["test"], abs=1e-5)
    assert answers(config, workdir, data, tmp_path) == [
        row["output"] for row in read_records(workdir, "test")
    ]


def test_checkpoints_hold_only_what_training_changed(run):
    _, workdir, _ = run
    stored = [name for name in last_tensors(workdir) if name.startswith(("params.llm", "params.encoders"))]
    assert stored
    assert all("lora_" in name for name in stored)
    assert not (workdir / "frozen").exists()


def test_another_base_model_is_refused_by_name_and_a_moved_one_is_not(run, tmp_path):
    config, workdir, _ = run
    data, other = workdir.parent / "moved" / "test", save_llm(tmp_path / "other", seed=1)
    moved = str(shutil.copytree(config.model.llm, tmp_path / "copy"))
    assert answers(config, workdir, data, tmp_path, model__llm=moved) == answers(
        config, workdir, data, tmp_path
    )
    with pytest.raises(
        InputError, match=r"trained with config\.model\.llm='.*llm', and '.*other' is another"
    ):
        answers(config, workdir, data, tmp_path, model__llm=other)
    with pytest.raises(InputError, match=r"model\.llm \('.*llm' -> '.*other'\)"):
        pipeline.train(changed(config, model__llm=other, data__root=str(data.parent)), workdir)
    warm = changed(config, model__llm=other, data__root=str(data.parent), init_from=str(workdir))
    with pytest.raises(InputError, match="other pretrained weights"):
        pipeline.train(warm, tmp_path / "warm")


def test_resume_is_bit_exact_with_lora_dropout(run, tmp_path):
    config, workdir, _ = run
    config = changed(config, data__root=str(workdir.parent / "moved"), log__pictures=0, optim__horizon=6)
    config.data.cache_dir = str(tmp_path / "cache")
    for steps in (2, 6):
        pipeline.train(changed(config, train__steps=steps), tmp_path / "run")
    assert "Resuming from step 2" in (tmp_path / "run" / "log.txt").read_text()
    assert_same(last_tensors(tmp_path / "run"), last_tensors(workdir))


def test_check_reads_every_clip_and_draws(root, tmp_path):
    config = tiny_config(root, log__pictures=1)
    check(config, tmp_path / "out")
    assert len(list((tmp_path / "out" / "pictures").iterdir())) == 3
    path = root / "valid" / "0001.wav"
    soundfile.write(path, [float("nan")], 16000, "FLOAT")
    with pytest.raises(InputError, match=r"valid\.json, record 2: .*0001\.wav.*NaN"):
        check(config, tmp_path / "out")


def test_a_warm_start_carries_a_random_models_words_over_by_name(root, tmp_path):
    config = tiny_config(root, train__steps=1, optim__lr=1e-9)
    before = pipeline.train(config, tmp_path / "first")
    edit_records(root / "train.json", lambda records: records.append({**records[0], "text": "aardvark"}))
    after = pipeline.train(changed(config, init_from=str(tmp_path / "first"), seed=1), tmp_path / "second")
    # The one new word takes a little of the probability.
    assert 0 < after["test"]["loss"] - before["test"]["loss"] < 0.3


@pytest.mark.slow
@pytest.mark.realdata
def test_small_learns_digits_and_then_follows_the_prompt(shared, tmp_path):
    root = shared / "data" / "speech"

    def config_for(name, **changes):
        files = {"train": "train", "val": "valid", "test": "test"}
        named = {f"data__{key}": f"{name}_{file}.json" for key, file in files.items()}
        return tiny_config(root, "small", **named, **changes)

    assert pipeline.train(config_for("digits"), tmp_path / "digits")["test"]["exact"] >= 0.9
    files = (tmp_path / "digits" / "checkpoints").glob("*/**/*")
    kept = len(list((tmp_path / "digits" / "checkpoints").iterdir()))
    # Whisper-tiny's encoder in float32, and SmolLM2 in bfloat16.
    assert sum(file.stat().st_size for file in files) / kept < 0.15 * (33e6 + 269e6)

    config = config_for("multitask", init_from=str(tmp_path / "digits"), train__epochs=4.0)
    pipeline.train(config, tmp_path / "multitask")
    records = json.loads((root / "digits_valid.json").read_text())["annotation"]
    digits = [int(record["path"].removeprefix("digits/")[0]) for record in records]
    for prompt, expected in {
        "": [record["text"] for record in records],
        "Is the spoken digit odd or even?": [("even", "odd")[digit % 2] for digit in digits],
        "Is the spoken digit greater than four? Say yes or no.": [
            ("no", "yes")[digit > 4] for digit in digits
        ],
    }.items():
        said = answers(
            config, tmp_path / "multitask", root / "digits_valid.json", tmp_path, predict__prompt=prompt
        )
        assert sum(map(str.__eq__, said, expected)) >= 0.85 * len(expected), prompt
