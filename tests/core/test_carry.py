import pytest
import torch

import pipeline
from pipeline import optim
from tests import recurrent
from tests.helpers import assert_close, assert_same, run_steps


def start(model, **options):
    task = pipeline.Task(model, recurrent.loss_fn, recurrence=recurrent.RECURRENCE)
    return pipeline.init_state(task, optim.sgd(0.3), batch_size=4, **options)


@pytest.mark.parametrize(("accum_steps", "traced"), [(1, False), (2, False), (2, True)])
def test_windows_match_a_plain_loop(accum_steps, traced):
    model = recurrent.make_model()
    windows = [recurrent.cut(recurrent.sequences(4, seed), index) for seed in range(2) for index in range(3)]
    step = pipeline.jit(pipeline.train_step, donate=True, compile=traced, backend="fx")
    state, _ = run_steps(start(model, accum_steps=accum_steps), windows, step)
    assert step.fallback is None

    optimizer, hidden = torch.optim.SGD(model.parameters(), lr=0.3), None
    for window in windows:
        hidden = torch.zeros(4, recurrent.WIDTH) if window["starts"].all() else hidden.detach()
        loss, hidden = recurrent.unroll(model, window, hidden)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_close(state.params, dict(model.state_dict()))
    assert_close(state.carry["hidden"], hidden.detach())


def test_only_the_non_finite_rows_of_the_carry_are_reset():
    before, window = start(recurrent.make_model()), recurrent.cut(recurrent.sequences(4), 0)
    clean, _ = pipeline.train_step(before, window)
    window["x"][2, 0] = torch.nan
    after, _ = pipeline.train_step(before, window)
    assert_same(after.params, before.params)
    assert_same(after.carry["hidden"], clean.carry["hidden"] * torch.tensor([[1], [1], [0], [1]]))


def test_a_batch_of_another_size_is_refused():
    with pytest.raises(pipeline.InputError, match="3 rows, but the carry has 4"):
        pipeline.train_step(start(recurrent.make_model()), recurrent.cut(recurrent.sequences(3), 0))
