import dataclasses

import pytest
import torch

import pipeline
from pipeline.run.modes import replay
from tests import toy
from tests.runs import configured, train


def failing(spoil, bad_steps):
    """The toy config, whose loss gets `spoil(logits)` added in the training calls listed."""
    calls = []

    def build(config, request):
        def encode_fn(model, batch):
            calls.append(1)
            return {**batch, "bad": torch.tensor(len(calls) in bad_steps)}

        def loss_fn(model, batch):
            extra = spoil(model(batch["x"])).mean() if batch["bad"] else torch.tensor(0.0)
            return {**toy.loss_fn(model, batch), "extra": extra}

        return dataclasses.replace(toy.build_task(config, request), loss_fn=loss_fn, encode_fn=encode_fn)

    config = toy.get_config()
    config.task = build
    return configured({"data.val": "none", "guard.max_bad_steps": 3, "train.log_every": 100}, config)


def log_of_negative(logits):
    return torch.log(-logits.abs())


def root_at_zero(logits):
    return torch.sqrt(0 * logits)


@pytest.mark.parametrize("first", [1, 2, 3, 4])
def test_the_run_stops_at_exactly_the_nth_bad_step(tmp_path, first):
    with pytest.raises(pipeline.RunError, match=rf"(?s)step {first + 2}: 3 steps in a row.*--mode=replay"):
        train(tmp_path, {}, failing(log_of_negative, range(first, first + 3)))


def test_fewer_bad_steps_in_a_row_are_survived(tmp_path):
    assert train(tmp_path, {}, failing(log_of_negative, {2, 3, 5, 6, 8}))["step"] == 12


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (log_of_negative, ["Forward: aten.log.default first gave NaN", "torch.log(-logits.abs())"]),
        (root_at_zero, ["Backward: Function 'MulBackward0'", "torch.sqrt(0 * logits)"]),
    ],
)
def test_the_dump_replays_and_names_the_operation(tmp_path, spoil, expected):
    with pytest.raises(pipeline.RunError):
        train(tmp_path, {}, failing(spoil, range(4, 99)))
    findings = "\n".join(replay.replay(failing(spoil, ()), tmp_path))
    assert all(text in findings for text in expected), findings


def test_anomaly_detection_stops_at_the_first_nan(tmp_path):
    with pytest.raises(pipeline.RunError, match=r"step 2: Function 'MulBackward0'"):
        train(tmp_path, {"guard.detect_anomaly": True}, failing(root_at_zero, {2}))
