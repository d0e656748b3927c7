import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import pipeline
from pipeline.compiler import flops
from tests.helpers import assert_same

MODELS = {
    "products": (lambda: nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3, bias=False)), (5, 2, 8)),
    "convolutions": (
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ConvTranspose2d(4, 2, 3, 2)),
        (2, 3, 9, 9),
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0), (5, 3, 8)),
    "lstm": (lambda: nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 16, bidirectional=True)), (5, 3, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_and_its_graph_count_what_torch_counts_with_unfused_kernels(name):
    build, shape = MODELS[name]
    state = pipeline.init_state(
        pipeline.Task(build(), lambda m, x: m(x)[0].square().sum()), pipeline.optim.sgd(0.1)
    )
    batch = torch.randn(shape)
    with (
        FlopCounterMode(display=False) as reference,
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
    ):
        pipeline.train_step(state, batch)
    with flops.Counter() as counter:
        counted, _ = pipeline.train_step(state, batch)
    step = pipeline.jit(pipeline.train_step, backend="fx")
    step(state, batch)
    # The fused LSTM also differentiates its first hidden state, which the unfused one skips.
    first_states = 2 * (2 * 3 * 64 * 16) if name == "lstm" else 0
    assert counter.flops == step.graph_flops == reference.get_total_flops() + first_states
    assert_same(counted.params, pipeline.train_step(state, batch)[0].params)
