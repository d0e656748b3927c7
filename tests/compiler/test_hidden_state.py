"""A step with state that a graph cannot hold runs uncompiled, and one with a mere cache compiles."""

import functools
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor

import pipeline
from pipeline import optim
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, run_steps

CALLS = 0


def scaled_by(factor):
    """A loss whose `factor(model, loss)` may keep state."""

    def loss_fn(model, batch):
        loss = classify(model, batch)
        return loss * factor(model, loss)

    return loss_fn


def numpy_generator(model):
    generator = np.random.default_rng(0)
    return lambda *_: generator.uniform(), lambda: generator.uniform()


def python_generator(model):
    draw = random.Random(0).random
    return lambda *_: draw(), draw


def torch_generator(model):
    generator = torch.Generator().manual_seed(0)
    return lambda *_: torch.rand((), generator=generator), generator.get_state


def attribute(model):
    def factor(model, loss):
        model[0].calls += 1
        return model[0].calls

    model[0].calls = 0
    return factor, lambda: model[0].calls


def closure(model):
    calls = 0

    def factor(*_):
        nonlocal calls
        calls += 1
        return 1 if calls < 3 else 2

    return factor, lambda: calls


def count_globally():
    global CALLS
    CALLS += 1
    return CALLS


def global_variable(model):
    globals()["CALLS"] = 0
    return lambda *_: count_globally(), lambda: CALLS


def iterator(model):
    counter = itertools.count(1)
    return lambda *_: next(counter), lambda: next(counter)


def array(model):
    calls = np.zeros(1)
    return lambda *_: float(np.add(calls, 1, out=calls)[0]), lambda: calls[0]


def outside_tensor(model):
    calls = torch.zeros(2)
    return lambda *_: calls[0].add_(1).clone(), lambda: calls


def plain_tensor_attribute(model):
    def factor(model, loss):
        model.clock = model.clock + 1
        return model.clock

    model.clock = torch.zeros(())
    return factor, lambda: model.clock


def history(model):
    losses = []
    return lambda model, loss: losses.append(loss.detach()) or 1, lambda: losses


def previous_loss(model):
    kept = types.SimpleNamespace(loss=None)

    def factor(model, loss):
        previous, kept.loss = kept.loss, loss.detach()
        return kept.loss if previous is None else previous

    return factor, lambda: kept.loss


def latest_loss(model):
    log = {}
    return lambda model, loss: log.update(loss=loss.detach()) or 1, lambda: log


def first_call(model):
    def factor(model, loss):
        first, model.started = not model.started, True
        return 3 if first else 1

    model.started = False
    return factor, lambda: model.started


def torchmetrics_object(model):
    mean = pytest.importorskip("torchmetrics").MeanMetric(nan_strategy="disable")
    return lambda model, loss: mean.update(loss.detach()) or 1, lambda: (mean.compute(), mean.update_count)


STATEFUL = [
    numpy_generator, python_generator, torch_generator, attribute, closure, global_variable, iterator, array,
    outside_tensor, plain_tensor_attribute, history, previous_loss, latest_loss, first_call,
    torchmetrics_object,
]  # fmt: skip


def train(case, traced):
    model = mlp()
    factor, observe = case(model)
    state = pipeline.init_state(pipeline.Task(model, scaled_by(factor)), optim.sgd(0.1))
    step = pipeline.jit(pipeline.train_step, donate=True, compile=traced, backend="fx")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state, _ = run_steps(state, [make_batch(seed) for seed in range(4)], step)
    return state.params, observe(), [str(w.message) for w in caught if "uncompiled" in str(w.message)]


@pytest.mark.parametrize("case", STATEFUL)
def test_python_state_is_noticed_and_the_trace_leaves_no_mark(case):
    *actual, said = train(case, traced=True)
    assert len(said) == 1
    assert "Error" not in said[0]
    assert_same(actual, list(train(case, traced=False)[:2]))


@pytest.mark.parametrize("new", [np.random.default_rng, random.Random])
def test_a_new_unseeded_generator_is_noticed(new):
    said = train(lambda model: (lambda *_: new().random(), lambda: 0), traced=True)[2]
    assert said == [
        "The step runs uncompiled: it draws from `random` or NumPy, and a graph would repeat one draw."
    ]


def test_the_warning_names_the_state():
    assert "it changes model.0.calls" in train(attribute, traced=True)[2][0]


def table_cache(model):
    def factor(model, loss):
        if model.length < 3:
            model.length, model.table = 3, torch.arange(3.0).cos() * model.rate
        return model.table.sum()

    model.length, model.table = 0, None
    model.register_buffer("rate", torch.tensor(0.5))
    return factor, lambda: model.table


def lru_cache(model):
    table = functools.lru_cache(lambda size: torch.ones(size))
    return lambda *_: table(2).mean(), lambda: table(2)


def hooked_features(model):
    features = {}
    model[2].register_forward_hook(lambda module, inputs, output: features.update(hidden=output))
    return lambda *_: features["hidden"].square().mean(), lambda: features.get("hidden")


def old_weight_norm(model):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model[0])
    return lambda *_: 1, lambda: model[0].weight


@pytest.mark.parametrize("case", [table_cache, lru_cache, hooked_features, old_weight_norm])
def test_a_cache_or_a_value_left_for_the_loss_compiles(case):
    params, left, said = train(case, traced=True)
    assert said == []
    assert not isinstance(left, FakeTensor)
    assert_close(params, train(case, traced=False)[0])


@pytest.mark.parametrize("weight", [lambda: [1.0], lambda: torch.ones(1)], ids=["number", "tensor"])
def test_a_value_changed_between_steps_is_noticed_while_watching(weight):
    weight, model = weight(), mlp()
    factor, _ = hooked_features(model)
    task = pipeline.Task(model, scaled_by(lambda *args: weight[0] * factor(*args)))
    step = pipeline.jit(pipeline.train_step, donate=True, backend="fx")
    state, _ = step(pipeline.init_state(task, optim.sgd(0.1), donate=True), make_batch())
    with step.watching(state):
        pipeline.eval_step(state, make_batch())
        state.params["0.bias"].zero_()
    assert step.fallback is None
    with pytest.warns(UserWarning, match="weight.* was changed between steps"), step.watching(state):
        weight[0] = 0.0
    assert step(state, make_batch())[1]["loss"] == 0
