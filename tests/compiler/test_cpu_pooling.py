import pytest
import torch
from torch import nn

import pipeline
from pipeline import optim
from pipeline.compiler import tracing
from pipeline.compiler.cpu_pooling import keep_pooling_kernels
from tests.helpers import assert_close


@pytest.mark.parametrize("backend", ["fx", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling_keeps_torchs_kernels_and_its_gradients(layout, backend):
    graphs = []

    def rewriting(graph, inputs):
        graphs.append(keep_pooling_kernels(graph))
        return tracing.BACKENDS[backend](graph, inputs)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(2))
    state = pipeline.init_state(
        pipeline.Task(model, lambda model, x: model(x).square().mean()), optim.sgd(0.1)
    )
    batch = torch.randn(2, 3, 10, 12).contiguous(memory_format=layout)
    step = pipeline.jit(pipeline.train_step, backend=rewriting)
    assert_close(step(state, batch)[0].params, pipeline.train_step(state, batch)[0].params)
    assert step.fallback is None
    assert "aten.max_pool2d" not in graphs[0].code
