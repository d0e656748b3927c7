"""Sharding, and a run that leaves for JAX and returns. JAX's device count is set as a process starts."""

import runpy
import shutil
import sys

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import pipeline
from pipeline import InputError
from pipeline.tasks.sgg.demo import write_scenes
from tests import runs
from tests.helpers import assert_close, assert_same, make_batch, mlp_task, run_steps
from tests.interop.lowered import relative_error
from tests.tasks.sgg.harness import tiny_config

EXAMPLE = str(runs.ROOT / "docs" / "examples" / "sgg_on_four_devices.py")


def in_a_new_process(tmp_path, fn, *arguments):
    job = runs.Job(tmp_path / "output.txt", fn, *arguments)
    assert job.status() == 0, job.output
    return job.output


def run_the_example(workdir):
    sys.argv = [EXAMPLE, str(workdir), "3"]
    example = runpy.run_path(EXAMPLE, run_name="__main__")
    start = pipeline.reopen(workdir.with_name("stayed"))
    weight = example["tree"]["params"]["node_input"]["weight"]
    assert weight.addressable_shards[3].data.size == weight.size // 4
    alone = example["train_in_jax"](start.state, start.batches(3), jax.devices()[:1])
    alone, together = (pipeline.from_jax(tree, like=start.state) for tree in (alone, example["tree"]))
    print("Four devices against one:", relative_error(together.params, alone.params))
    assert_close(together, alone, atol=1e-5)


@pytest.mark.slow
def test_the_example_matches_one_device_and_a_run_that_stayed(tmp_path, record_property):
    write_scenes(tmp_path / "data", images=24)
    settings = {"compile": "off", "log__tensorboard": False, "log__pictures": 0, "model__dropout": 0.0}
    settings |= {"optim__eps": 1e-4, "optim__warmup_steps": 0, "optim__horizon": 8}

    def train(name, steps):
        pipeline.train(tiny_config(tmp_path / "data", train__steps=steps, **settings), tmp_path / name)
        return runs.last_tensors(tmp_path / name)

    train("left", 2)
    shutil.copytree(tmp_path / "left", tmp_path / "stayed")
    record_property("output", in_a_new_process(tmp_path, run_the_example, tmp_path / "left"))
    assert_close(train("left", 8), train("stayed", 8), atol=1e-5)


def shard_explicitly():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))
    state, batch = pipeline.init_state(mlp_task(batchnorm=True), pipeline.optim.sgd(0.1, 0.9)), make_batch()

    def place(array):
        spec = PartitionSpec("rows") if array.ndim and len(array) % 4 == 0 else PartitionSpec()
        return jax.device_put(array, NamedSharding(mesh, spec))

    tree, arrays = jax.tree.map(place, (pipeline.to_jax(state), pipeline.to_jax(batch)))
    after, _ = jax.jit(pipeline.as_jax_step(state))(tree, arrays)
    assert after["params"]["0"]["weight"].addressable_shards[3].data.shape == (2, 4)
    assert_close(pipeline.from_jax(after, like=state), pipeline.train_step(state, batch)[0])
    loss = pipeline.as_jax(state, state.task.loss_fn, train=True)
    grads = jax.jit(jax.grad(lambda params, batch: loss(params, batch)[0]))(tree["params"], arrays)
    assert_close(pipeline.from_jax(grads), pipeline.from_jax(after["opt_state"]["trace"]))


def test_weights_and_batch_on_a_mesh_with_explicit_axes(tmp_path):
    in_a_new_process(tmp_path, shard_explicitly)


def test_a_reopened_run_resumes_from_the_state_that_it_is_given(tmp_path):
    settings = {"optim.horizon": 9, "optim.ema_decay": 0.5, "optim.freeze": ("0",)}
    runs.train(tmp_path / "stayed", settings | {"train.steps": 9})
    runs.train(tmp_path / "left", settings | {"train.steps": 3})
    run, late = (pipeline.reopen(tmp_path / "left", runs.configured({})) for _ in range(2))
    with pytest.raises(InputError, match="only at step 3"):
        run.save(run.state)
    state, _ = run_steps(run.state, run.batches(4))
    with pytest.raises(InputError, match="other frozen weights"):
        run.save(state.replace(frozen={name: weight + 1 for name, weight in state.frozen.items()}))
    run.save(state)
    with pytest.raises(InputError, match="have changed since"):
        late.save(state)
    runs.train(tmp_path / "left", settings | {"train.steps": 9})
    assert_same(runs.last_tensors(tmp_path / "left"), runs.last_tensors(tmp_path / "stayed"))
