"""What decides a step's route on a GPU, checked with fake CUDA tensors and a stand-in for the capture."""

import contextlib
import functools
import importlib.metadata
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import pipeline
from pipeline import optim
from pipeline.compiler import cuda_graph, tracing
from pipeline.core.batches import to_device
from tests.helpers import assert_close, classify, make_batch, mlp, mlp_task, run_steps


def traced_on_cuda(fn, *shapes):
    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda") for shape in shapes]
    return tracing.trace(lambda *tensors: [fn(*tensors)], inputs)


@pytest.mark.parametrize(
    ("fn", "capturable"),
    [
        (lambda x: torch.linalg.vector_norm(x @ x), True),
        (lambda x: torch.index_put_(x + 1, (x > 0,), x.sum()), False),
        (lambda x: torch.linalg.eigh(x)[0], False),
        (torch.linalg.inv, False),
    ],
)
def test_an_operator_that_waits_for_the_device_is_not_captured(fn, capturable):
    assert cuda_graph.can_capture(traced_on_cuda(fn, (3, 3))) == capturable


@pytest.mark.parametrize(
    ("version", "capturable"), [("0.26.0", False), ("0.28.0+cu130", False), ("0.29.1", True)]
)
def test_deformable_convolutions_are_captured_only_where_they_use_the_stream(
    version, capturable, monkeypatch
):
    from torchvision.ops import deform_conv2d

    graph = traced_on_cuda(deform_conv2d, (1, 1, 3, 3), (1, 2, 3, 3), (1, 1, 1, 1))
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert cuda_graph.can_capture(graph) == capturable


def test_a_failed_capture_leaves_the_step_compiled(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(1)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", refuse)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(cuda_graph, "_undone_on_failure", lambda *_: contextlib.nullcontext())
    total, replay = torch.zeros(()), cuda_graph.Replayer(lambda total, x: [total.add_(x)], pool=object())
    replay([total], [torch.ones(())])
    with pytest.warns(UserWarning, match="not replayed as a CUDA graph: operation not permitted"):
        replay([total], [torch.ones(())])
    replay([total], [torch.ones(())])
    assert (total, len(attempts)) == (3, 1)


class FakeCuda:
    """Stands in for capturing. It logs each call of a step with the number of graphs that hold memory."""

    def __init__(self, monkeypatch):
        self.graphs, self.pools, self.log, self.capturing = weakref.WeakSet(), [], [], None
        monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), {}))
        monkeypatch.setattr(torch.cuda, "graph", self.capture)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
        monkeypatch.setattr(cuda_graph, "_undone_on_failure", lambda *_: contextlib.nullcontext())

    @contextlib.contextmanager
    def capture(self, graph, pool, **options):
        assert pool not in self.pools or any(other.pool() is pool for other in self.graphs), "a dead pool"
        graph.pool, self.capturing = lambda: pool, graph
        self.pools.append(pool)
        self.graphs.add(graph)
        yield
        self.capturing = None

    def add(self, total, x):
        self.log.append(("capture" if self.capturing else "run", len(self.graphs)))
        if self.capturing:
            self.capturing.replay = lambda: total.add_(x)
        return [total if self.capturing else total.add_(x)]


def test_a_step_never_runs_beside_the_memory_of_its_graphs(monkeypatch):
    cuda, pool = FakeCuda(monkeypatch), object()
    short, long = (cuda_graph.Replayer(cuda.add, pool) for _ in range(2))
    total, moved = torch.zeros(()), torch.zeros(())

    def events(state, *replayers):
        cuda.log.clear()
        for replay in replayers:
            replay([state], [torch.ones(())])
        return cuda.log

    assert events(total, short, short, short) == [("run", 0), ("capture", 1)]
    assert events(total, long, short, long, short, long) == [("run", 0), ("capture", 1), ("capture", 2)]
    assert cuda.pools[-1] is cuda.pools[-2]
    cuda_graph.release_memory()
    assert not cuda.graphs
    assert events(total, long, short, long) == [("capture", 1), ("capture", 2)]
    assert events(moved, long, long, long) == [("run", 0), ("capture", 1)]
    assert (total, moved) == (11, 3)


@pytest.mark.gpu
def test_a_new_shape_and_an_evaluation_do_not_double_the_memory():
    def batch(rows):
        return torch.randn(rows, 64, device="cuda", generator=torch.Generator("cuda").manual_seed(rows))

    def train(cuda_graphs):
        torch.manual_seed(0)
        model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.Tanh())))
        task = pipeline.Task(model, lambda model, x: model(x).square().mean())
        state = pipeline.init_state(task, optim.sgd(0.1), device="cuda")
        step = pipeline.jit(pipeline.train_step, donate=True, cuda_graphs=cuda_graphs)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for rows in (2**18, 2**18, 2**18 - 64, 2**18 - 64, 2**18, None, 2**18):
            if rows:
                state, _ = step(state, batch(rows))
            else:
                cuda_graph.release_memory()
                pipeline.compute_grads(state, batch(2**18))
        cuda_graph.release_memory()
        return state.params, torch.cuda.max_memory_reserved()

    (expected, plain_peak), (actual, peak) = train(False), train(True)
    assert_close(actual, expected)
    assert peak < 1.4 * plain_peak


@pytest.mark.gpu
def test_training_goes_on_after_a_real_capture_has_failed(monkeypatch):
    def loss_fn(model, batch):
        return classify(model, batch) + torch.linalg.inv(model[0].weight[:4]).square().mean() * 1e-3

    monkeypatch.setattr(cuda_graph, "can_capture", lambda graph: True)
    batches, results = to_device([make_batch(seed) for seed in range(4)], torch.device("cuda")), []
    for cuda_graphs in (True, False):
        state = pipeline.init_state(pipeline.Task(mlp(dropout=0.5), loss_fn), optim.sgd(0.01), device="cuda")
        with pytest.warns(UserWarning, match="not replayed") if cuda_graphs else contextlib.nullcontext():
            step = pipeline.jit(pipeline.train_step, donate=True, cuda_graphs=cuda_graphs)
            results.append(run_steps(state, batches, step))
    assert_close(*results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_replayed_step_of_make_step_sees_the_step_number(device, monkeypatch):
    replays = []

    class Replayer(cuda_graph.Replayer):
        def __call__(self, state, batch):
            replays.append(1)
            return self._fn(*state, *batch) if device == "cpu" else super().__call__(state, batch)

    monkeypatch.setattr(cuda_graph, "Replayer", Replayer)
    if device == "cpu":
        monkeypatch.setattr("pipeline.compiler.jit._on_one_gpu", lambda *_: True)
        monkeypatch.setattr(cuda_graph, "can_capture", lambda graph: True)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    task = pipeline.Task(mlp(), lambda model, batch, *, state: classify(model, batch) * state.step)
    batches = to_device([make_batch(seed) for seed in range(4)], torch.device(device))
    step = pipeline.jit(pipeline.make_step(pipeline.compute_grads), donate=True, backend="fx")
    actual, expected = (
        run_steps(pipeline.init_state(task, optim.sgd(0.1), device=device), batches, fn)
        for fn in (step, None)
    )
    assert_close(actual, expected)
    assert (len(replays), step.num_graphs) == (4, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_layer_is_traced_without_the_addresses_that_cudnn_wants(layer, device, monkeypatch):
    task = pipeline.Task(layer(4, 3), lambda model, batch: model(batch["x"])[0].square().mean())
    state, batch = (
        pipeline.init_state(task, optim.sgd(0.1), device=device),
        to_device(make_batch(), torch.device(device)),
    )
    if device == "cpu":
        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda rnn: rnn.weight_ih_l0.data_ptr())
    step = pipeline.jit(pipeline.train_step, backend="fx")
    assert_close(step(state, batch), pipeline.train_step(state, batch), atol=1e-5)
    assert (step.num_graphs, "flatten_parameters" in vars(task.model)) == (1, False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_deterministic_roi_align_is_traced(device):
    import torchvision

    deterministic = vars(importlib.import_module("torchvision.ops.roi_align"))["_roi_align"]
    boxes = torch.tensor([[0, 0.5, 0.5, 3, 4]], device=device)

    def task(pool):
        torch.manual_seed(0)
        return pipeline.Task(nn.Conv2d(1, 2, 1), lambda model, images: pool(model(images)).square().mean())

    images, step = torch.rand(1, 1, 5, 5, device=device), pipeline.jit(pipeline.train_step, backend="fx")
    pools = (
        lambda x: deterministic(x, boxes, 1.0, 2, 2, 2, False),
        lambda x: torchvision.ops.roi_align(x, boxes, 2, 1.0, 2),
    )
    traced, plain = (pipeline.init_state(task(pool), optim.sgd(0.1), device=device) for pool in pools)
    assert_close(step(traced, images), pipeline.train_step(plain, images), atol=1e-5)
    assert step.num_graphs == 1


def test_a_step_compiles_after_tf32_was_chosen_in_torchs_current_way(monkeypatch, request):
    compiled = []
    monkeypatch.setattr(
        "pipeline.compiler.codegen.compile_graph", lambda graph, *_, **__: compiled.append(1) or graph
    )
    monkeypatch.setattr(tracing, "_shared", type(tracing._shared)())
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for precision in ("tf32", "ieee"):
        matmul.fp32_precision = precision
        step = pipeline.jit(pipeline.train_step)
        step(pipeline.init_state(mlp_task(), optim.sgd(0.1)), make_batch())
        assert step.fallback is None
    assert len(compiled) == 2
