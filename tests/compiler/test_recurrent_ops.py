import gc
import weakref

import pytest
import torch
from torch import nn

import pipeline
from pipeline import optim
from pipeline.compiler import recurrent_ops
from tests.helpers import assert_close, assert_same, run_steps

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4),
    "deep two-way lstm": lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True),
    "lstm without biases": lambda: nn.LSTM(3, 4, bias=False),
    "projected lstm": lambda: nn.LSTM(3, 4, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, num_layers=2, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


def loss_fn(model, batch):
    output, state = model(batch)
    return output.float().square().mean() + state[-1].float().sin().mean()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def start(layer, **options):
    return pipeline.init_state(pipeline.Task(layer, loss_fn), optim.sgd(0.5), **options)


def sequences(steps=5):
    return torch.randn(3, steps, 2, 3, generator=torch.Generator().manual_seed(0))


def traced(backend="fx"):
    return pipeline.jit(pipeline.train_step, backend=backend)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "fx") for name in LAYERS), ("deep two-way lstm", "inductor")]
)
def test_a_traced_layer_trains_as_an_eager_one_and_runs_forward_once(name, backend, monkeypatch):
    state, step, calls, record = start(LAYERS[name]()), traced(backend), [], recurrent_ops._record
    monkeypatch.setattr(recurrent_ops, "_record", lambda *args: calls.append(1) or record(*args))
    assert_close(run_steps(state, sequences(), step)[0].params, run_steps(state, sequences())[0].params)
    assert step.fallback is None
    assert len(calls) == 3 * state.task.model.num_layers


def test_the_graph_does_not_grow_with_the_sequence():
    sizes = []
    step = traced(lambda graph, inputs: sizes.append(len(graph.graph.nodes)) or graph)
    run_steps(start(nn.GRU(3, 4)), [sequences(7)[0], sequences(200)[0]], step)
    assert abs(sizes[1] - sizes[0]) < 10


def test_dropout_between_layers_is_drawn_from_the_state():
    state, step, batch = start(nn.LSTM(3, 4, num_layers=2, dropout=0.5)), traced(), sequences()[0]
    assert_same(step(state, batch)[0].params, step(state, batch)[0].params)
    assert step(state, batch)[1]["loss"] != step(state.replace(step=state.step + 1), batch)[1]["loss"]
    assert step.fallback is None


def test_mixed_precision_stays_near_full_precision():
    layer, step, batch = nn.LSTM(3, 4), traced(), sequences()[0]
    mixed, full = step(start(layer, precision="bf16"), batch)[0], pipeline.train_step(start(layer), batch)[0]
    assert_close(mixed.params, full.params, atol=0.02)
    assert step.fallback is None


def layer_inputs():
    return [sequences()[0], torch.zeros(1, 2, 4), *(weight.detach() for weight in nn.GRU(3, 4).parameters())]


def test_a_copied_ticket_gives_the_same_gradients():
    inputs = layer_inputs()
    *outputs, ticket = torch.ops.purestep.recurrent_layer("gru", inputs, True, None)
    recomputed, recorded = (
        torch.ops.purestep.recurrent_layer_backward("gru", inputs, True, None, given, outputs)
        for given in (ticket.clone(), ticket)
    )
    assert_same(recomputed, recorded)


def test_a_recording_that_no_backward_pass_reads_is_freed_with_its_ticket():
    ticket = torch.ops.purestep.recurrent_layer("gru", layer_inputs(), True, None)[-1]
    leaf = weakref.ref(ticket.untyped_storage().purestep_recording[0][0])
    assert leaf() is not None
    del ticket
    gc.collect()
    assert leaf() is None
