"""Whole models in JAX against torch: well-known families, and the five tasks' demos."""

import contextlib
from unittest import mock

import jax
import pytest
import torch

import pipeline
from pipeline import tasks
from pipeline.core import losses
from pipeline.core.batches import map_tensors
from pipeline.run.config import building, config_files
from pipeline.run.feed import loading
from pipeline.run.feed.training import training_batches
from tests.helpers import run_steps
from tests.interop import families
from tests.interop.lowered import UNOPTIMISED, loss_and_gradient_errors, relative_error, slow_but, state_of
from tests.runs import configured

pytestmark = pytest.mark.filterwarnings("ignore")

# On these demos' flat pictures, torch's own float32 gradient is 1e-3 to 1e-2 away from its float64 one.
TIPS_A_RELU = ("grounding", "planning")


@pytest.mark.parametrize("name", slow_but([*families.NAMED, *families.FURTHER], ["Llama", "LSTM"]))
def test_a_family_has_torchs_loss_and_gradients(name, record_property):
    torch.manual_seed(0)
    model, loss_fn, batch = (families.NAMED | families.FURTHER)[name]()
    errors = loss_and_gradient_errors(state_of(model, loss_fn), batch)
    record_property("errors", errors)
    assert max(errors) < 1e-4


@contextlib.contextmanager
def demo(name, cache, steps, double):
    """A demo's task without dropout, its first batches, and its batch size."""
    settings = {"device": "cpu", "model.dropout": 0.0, "data.cache_dir": str(cache), "data.num_workers": 0}
    config = building.resolve(configured(settings, config_files.load_config(name)))
    task = building.build_task(config, pipeline.Request())
    state = pipeline.init_state(task, pipeline.optim.sgd(0.0), batch_size=config.data.batch_size)
    loading.prepare(state)
    batches = list(training_batches(state, loading.Feed.of(config), range(steps), bucketed=True))
    if double:
        task.model.double()
        batches = map_tensors(lambda x: x.double() if x.is_floating_point() else x, batches)
    casts = contextlib.nullcontext()
    if double and name == "kie":  # Its model casts to float32 on the way.
        casts = mock.patch.object(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64 if double else torch.float32)
    try:
        with jax.enable_x64(double), casts:
            yield task, batches, config.data.batch_size
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", tasks.names())
def test_a_demo_has_torchs_loss_and_gradients(name, tmp_path_factory, record_property):
    def loss_fn(model, arguments):
        counts = losses.count(task, arguments[0])
        return losses.shares(losses.read_loss(task.loss_fn(model, *arguments)), counts, counts)["loss"]

    with demo(name, tmp_path_factory.getbasetemp(), 1, name in TIPS_A_RELU) as (task, batches, rows):
        state = pipeline.init_state(task, pipeline.optim.sgd(0.1), batch_size=rows)
        errors = loss_and_gradient_errors(state, batches + [state.carry] * bool(task.recurrence), loss_fn)
    record_property("errors", errors)
    assert max(errors) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", tasks.names())
def test_ten_steps_in_jax_between_twenty_here_match_thirty_here(name, tmp_path_factory, record_property):
    schedule = pipeline.schedules.warmup_cosine(total_steps=30, warmup_steps=3, start=0.1)
    optimizer = pipeline.optim.adamw(1e-3, eps=1e-4, clip_norm=1.0, schedule=schedule)
    with demo(name, tmp_path_factory.getbasetemp(), 30, name != "speech") as (
        task,
        batches,
        rows,
    ):
        left, _ = run_steps(
            pipeline.init_state(task, optimizer, ema_decay=0.9, batch_size=rows), batches[:10]
        )
        step = jax.jit(pipeline.as_jax_step(left), compiler_options=UNOPTIMISED)
        tree, _ = run_steps(pipeline.to_jax(left), pipeline.to_jax(batches[10:20]), step)
        returned, _ = run_steps(pipeline.from_jax(tree, like=left), batches[20:])
        stayed, _ = run_steps(left, batches[10:])

    def parts(state):
        return {"params": state.params, "ema": state.ema, **{s: state.opt_state[s] for s in ("mu", "nu")}}

    errors = {name: relative_error(part, parts(stayed)[name]) for name, part in parts(returned).items()}
    record_property("errors", errors)
    assert int(returned.step) == int(returned.opt_state["count"]) == 30
    assert max(errors.values()) < 1e-4
