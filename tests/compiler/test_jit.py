import random
from collections import UserDict

import pytest
import torch
from torch.utils import _pytree as pytree

import pipeline
from pipeline import optim, schedules
from pipeline.compiler import tracing
from pipeline.compiler.flat_tree import state_leaves
from pipeline.core.batches import to_device
from tests.helpers import assert_close, assert_same, classify, make_batch, mlp, mlp_task, run_steps


def full_state(lr=0.01, dropout=0.0, **options):
    optimizer = optim.adamw(
        lr,
        eps=1e-4,
        clip_norm=0.5,
        schedule=schedules.warmup_cosine(total_steps=9, warmup_steps=2, start=0.1),
    )
    task = mlp_task(batchnorm=True, dropout=dropout)
    return pipeline.init_state(task, optimizer, ema_decay=0.9, guards=pipeline.Guards(max_loss=50), **options)


def batches_with_a_nan(device="cpu"):
    batches = [make_batch(seed) for seed in range(6)]
    batches[3]["x"][0, 0] = float("nan")
    return to_device(batches, torch.device(device))


def test_donation_alone_gives_the_same_bits_in_the_same_memory():
    state, batches = full_state(dropout=0.5), batches_with_a_nan()
    expected = run_steps(state, batches)
    address = state.params["0.weight"].data_ptr()
    actual = run_steps(state, batches, pipeline.jit(pipeline.train_step, donate=True, compile=False))
    assert_same(actual, expected)
    assert actual[0].params["0.weight"].data_ptr() == address


@pytest.mark.parametrize("compile", [False, True])
def test_a_donated_state_cannot_be_used_again_but_its_metrics_can(compile):
    step = pipeline.jit(pipeline.train_step, donate=True, compile=compile, backend="fx")
    old = full_state(precision="fp16")
    state, metrics = step(old, make_batch())
    kept = pytree.tree_map(torch.clone, metrics)
    step(state.with_hyperparams(weight_decay=0.5), make_batch(1))
    assert_same(metrics, kept)
    for use in (step, pipeline.train_step, pipeline.eval_step):
        with pytest.raises(RuntimeError, match="was donated"):
            use(old, make_batch())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_matches_eager_and_shares_code_between_rates(device):
    batches = batches_with_a_nan(device)
    for lr in (0.01, 0.03):
        step = pipeline.jit(pipeline.train_step, donate=True)
        graphs_before = tracing.shared_graph_count()
        actual = run_steps(full_state(lr, device=device), batches, step)
        assert (step.num_graphs, step.fallback) == (1, None)
        assert_close(actual, run_steps(full_state(lr, device=device), batches), atol=1e-5)
        assert actual[0].counters["nonfinite"] == 1
    assert tracing.shared_graph_count() == graphs_before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_dropout_is_a_function_of_the_state(device):
    step = pipeline.jit(pipeline.train_step, donate=True)
    state = pipeline.init_state(mlp_task(dropout=0.5), optim.sgd(0.0), device=device)
    batch = to_device(make_batch(), state.device)
    generator_state = torch.get_rng_state()
    snapshots, losses = [], []
    for _ in range(4):
        snapshots.append(state.clone())
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    assert len(set(losses)) == 4
    assert [float(step(snapshot, batch)[1]["loss"]) for snapshot in snapshots] == losses
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert step.fallback is None


def test_one_graph_per_shape_whatever_the_numbers():
    traced = []
    step = pipeline.jit(
        pipeline.train_step, donate=True, backend=lambda graph, _: traced.append(graph) or graph
    )
    state = full_state()
    for index in range(8):
        state, metrics = step(state.with_hyperparams(lr_scale=0.5**index), make_batch(index, 6 + index % 2))
    assert len(traced) == 2
    assert metrics["lr"] < 1e-4
    operators = {str(node.target) for node in traced[0].graph.nodes}
    assert {"aten.tanh.default", "aten.tanh_backward.default"} <= operators
    assert {
        "purestep.global_norm.default",
        "purestep.adam_.default",
        "purestep.average_.default",
    } <= operators
    assert "aten._local_scalar_dense.default" not in operators


def test_without_donation_the_old_state_survives():
    state = full_state()
    before = state.clone()
    actual = pipeline.jit(pipeline.train_step, backend="fx")(state, make_batch())
    assert_same(state, before)
    assert_close(actual, pipeline.train_step(state, make_batch()))


def test_reordered_params_get_their_own_graph():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4, bias=False))
    state = pipeline.init_state(pipeline.Task(model, classify), optim.sgd(0.1))
    step = pipeline.jit(pipeline.train_step, backend="fx")
    expected = step(state, make_batch())
    assert_close(step(state.replace(params=dict(reversed(state.params.items()))), make_batch()), expected)


@pytest.mark.parametrize("backend", ["fx", "inductor"])
def test_a_custom_step_may_read_the_old_state_after_updating(backend):
    def halfway(state, batch):
        new = pipeline.apply_grads(state, *pipeline.compute_grads(state, batch))
        return new.replace(
            params={name: (new.params[name] + old) / 2 for name, old in state.params.items()}
        ), {}

    batches, step = (
        [make_batch(seed) for seed in range(3)],
        pipeline.jit(halfway, donate=True, backend=backend),
    )
    assert_close(run_steps(full_state(), batches, step), run_steps(full_state(), batches, halfway), atol=1e-5)
    assert (step.num_graphs, step.fallback) == (1, None)


def test_eval_step_compiles():
    state, step = run_steps(full_state(), [make_batch()])[0], pipeline.jit(pipeline.eval_step, backend="fx")
    for ema in (False, True):
        assert_close(step(state, make_batch(), ema=ema), pipeline.eval_step(state, make_batch(), ema=ema))
    assert step.num_graphs == 2


def test_a_tensor_passed_twice_is_two_inputs():
    task = pipeline.Task(
        torch.nn.Linear(4, 4), lambda model, batch: (model(batch[0]) - batch[1]).square().mean()
    )
    state, step = pipeline.init_state(task, optim.sgd(0.1)), pipeline.jit(pipeline.train_step, backend="fx")
    x, y = make_batch(0)["x"], make_batch(1)["x"]
    step(state, (x, x))
    assert_close(step(state, (x, y)), pipeline.train_step(state, (x, y)))


def test_tracing_leaves_a_module_in_a_closure_alone():
    teacher = mlp(seed=1)
    task = pipeline.Task(
        mlp(), lambda model, batch: (model(batch["x"]) - teacher(batch["x"])).square().mean()
    )
    state, step = pipeline.init_state(task, optim.sgd(0.1)), pipeline.jit(pipeline.train_step, backend="fx")
    actual = step(state, make_batch())
    assert (step.num_graphs, teacher[0].weight.grad) == (1, None)
    assert_close(actual, pipeline.train_step(state, make_batch()))


def test_python_randomness_is_not_frozen_into_a_graph():
    task = pipeline.Task(mlp(), lambda model, batch: classify(model, batch) * random.random())
    step, state = pipeline.jit(pipeline.train_step, backend="fx"), pipeline.init_state(task, optim.sgd(0.1))
    with pytest.warns(UserWarning, match="draws from `random`"):
        first = step(state, make_batch())[1]["loss"]
    assert step(state, make_batch())[1]["loss"] != first


def test_shapes_past_the_limit_run_uncompiled():
    step, state = pipeline.jit(pipeline.train_step, backend="fx", max_graphs=1), full_state()
    step(state, make_batch())
    with pytest.warns(UserWarning, match="Pad them"):
        assert_same(step(state, make_batch(size=5)), pipeline.train_step(state, make_batch(size=5)))
    assert step.num_graphs == 1


def test_a_fault_in_the_loss_is_raised_as_itself(recwarn):
    state = pipeline.init_state(pipeline.Task(mlp(), lambda model, batch: batch["z"]), optim.sgd(0.1))
    with pytest.raises(KeyError, match="z"):
        pipeline.jit(pipeline.train_step, backend="fx")(state, make_batch())
    assert not [warning for warning in recwarn if "uncompiled" in str(warning.message)]


def test_the_quick_flattening_agrees_with_pytree():
    state = full_state(precision="fp16", freeze=["0"])
    assert list(map(id, state_leaves(state))) == list(map(id, pytree.tree_leaves(state)))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_graph_replay_never_waits_for_the_device(precision, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    batches, results = batches_with_a_nan("cuda"), []
    for cuda_graphs in (True, False):
        step = pipeline.jit(pipeline.train_step, donate=True, cuda_graphs=cuda_graphs)
        state, _ = run_steps(full_state(dropout=0.2, device="cuda", precision=precision), batches, step)
        state, _ = run_steps(state.with_hyperparams(lr_scale=0.5), batches, step)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results.append(run_steps(state, batches, step))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == 3 * len(batches) - 2
    assert_same(*results)


@pytest.mark.parametrize("backend", ["fx", pytest.param("inductor", marks=pytest.mark.slow)])
def test_two_gradients_of_one_state_share_their_draws_and_a_later_state_does_not(backend):
    def thrice(state, batch):
        states = (state, state.clone().replace(params=dict(state.params)), state.replace(step=state.step + 1))
        return [pipeline.compute_grads(each, batch)[1]["metrics"]["loss"] for each in states]

    task = pipeline.Task(mlp(dropout=0.5), lambda model, batch: classify(model, batch) + torch.rand(()))
    step = pipeline.jit(thrice, backend=backend)
    for fn in (thrice, step):
        first, second, later = fn(pipeline.init_state(task, optim.sgd(0.1)), make_batch())
        assert_close(first, second)
        assert abs(first - later) > 1e-3
    assert step.num_graphs == 1


def test_a_draw_that_a_graph_cannot_repeat_runs_uncompiled():
    task = pipeline.Task(
        mlp(), lambda model, b: classify(model, b) + model(b["x"]).sigmoid().bernoulli().sum()
    )
    step = pipeline.jit(lambda *a: [pipeline.compute_grads(*a)[1]["metrics"] for _ in range(2)], backend="fx")
    with pytest.warns(UserWarning, match="twice with one seed"):
        assert_same(*step(pipeline.init_state(task, optim.sgd(0.1)), make_batch()))


def test_compiled_evaluation_draws_as_uncompiled_evaluation_does():
    state = pipeline.init_state(pipeline.Task(mlp(), lambda model, batch: torch.rand(())), optim.sgd(0.1))
    step = pipeline.jit(pipeline.eval_step, backend="fx")
    wrapped = pipeline.jit(lambda state, batch: pipeline.eval_step(state, batch), backend="fx")
    for number in range(3):
        batch = make_batch(number)
        assert_same(step(state, batch, index=number), pipeline.eval_step(state, batch, index=number))
        assert_same([step(state, batch), wrapped(state, batch)], [pipeline.eval_step(state, batch)] * 2)
    assert (step.num_graphs, wrapped.num_graphs) == (2, 1)


def test_strings_select_a_graph_only_if_the_step_reads_them():
    def loss_fn(model, batch):
        return classify(model, batch) * {"easy": 1, "hard": 2}[batch["kind"]] * int(batch["weight"])

    state = pipeline.init_state(pipeline.Task(mlp(), loss_fn), optim.sgd(0.1), accum_steps=2)
    step = pipeline.jit(pipeline.train_step, backend="fx")
    for number in range(4):
        names = [f"{number}-{row}" for row in range(12)]
        batch = make_batch(number) | {"names": names, "kind": ["easy", "hard"][number % 2], "weight": "3"}
        assert_close(step(state, batch), pipeline.train_step(state, batch))
    assert (step.num_graphs, step.fallback) == (2, None)


def test_a_string_that_only_c_code_reads_selects_a_graph_too():
    task = pipeline.Task(mlp(), lambda model, batch: classify(model, batch) * len("".join(batch["words"])))
    state, step = pipeline.init_state(task, optim.sgd(0.1)), pipeline.jit(pipeline.eval_step, backend="fx")
    for word in ("a", "bc"):
        batch = make_batch() | {"words": [word]}
        assert_close(step(state, batch), pipeline.eval_step(state, batch))
    assert step.num_graphs == 2


def test_strings_and_a_tokenizers_output_pass_through_one_graph():
    class Encoding(UserDict):
        x = property(lambda self: self["x"])

    task = pipeline.Task(mlp(), classify, eval_fn=lambda model, batch: (batch["id"], model(batch["text"].x)))
    state, step = pipeline.init_state(task, optim.sgd(0.1)), pipeline.jit(pipeline.eval_step, backend="fx")
    for number in range(3):
        batch = {"id": [f"example {number}"], "text": Encoding(make_batch(number))}
        names, outputs = step(state, batch)
        assert names == batch["id"]
        assert_close(outputs, pipeline.eval_step(state, batch)[1])
    assert (step.num_graphs, step.fallback) == (1, None)


def test_batchnorm_after_a_transpose_runs_as_a_traced_graph():
    torch.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)])
    task = pipeline.Task(
        model, lambda model, x: model[1](model[0](x).transpose(1, 2)).relu().mean(2).square().mean()
    )
    state, x = pipeline.init_state(task, optim.sgd(0.1)), torch.randn(3, 5, 4)
    step = pipeline.jit(pipeline.train_step, backend="fx")
    assert_close(step(state, x), pipeline.train_step(state, x))
    assert step.num_graphs == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_module_is_traced():
    state = pipeline.init_state(
        pipeline.Task(torch.jit.script(mlp(batchnorm=True)), classify), optim.sgd(0.1)
    )
    step = pipeline.jit(pipeline.train_step, backend="fx")
    assert_close(step(state, make_batch()), pipeline.train_step(state, make_batch()))
    assert step.num_graphs == 1
