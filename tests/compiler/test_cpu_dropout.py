import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline import optim
from pipeline.compiler import tracing
from tests.helpers import assert_same


def test_masks_have_the_rate_are_independent_and_follow_the_state():
    def loss_fn(model, batch):
        kept = model.weight * batch
        return (F.dropout(kept, 0.25) + 2 * F.dropout(kept, 0.25)).sum()

    def gradient(state, batch):
        return pipeline.compute_grads(state, batch)[0]["weight"]

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return tracing.inductor(graph, inputs)

    state = pipeline.init_state(pipeline.Task(nn.Linear(301, 301, bias=False), loss_fn), optim.sgd(0.1))
    step, batch = pipeline.jit(gradient, backend=backend), torch.ones(301, 301)
    first = step(state, batch)
    assert step.fallback is None
    assert "aten.native_dropout.default" not in graphs[0].code
    # An element's gradient says which of the two masks kept it.
    shares = (0.75 * first).round().long().flatten().bincount() / first.numel()
    assert shares.tolist() == pytest.approx([1 / 16, 3 / 16, 3 / 16, 9 / 16], abs=0.006)
    assert_same(step(state, batch), first)
    assert not torch.equal(step(state.replace(step=state.step + 1), batch), first)
