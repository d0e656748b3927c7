import torch
from torch import nn
from torch._dynamo.utils import counters

import pipeline
from pipeline.compiler import cpp_units, tracing
from tests.helpers import assert_close, assert_same


def test_a_step_comes_back_from_disk_unless_one_of_its_constants_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpp_units, "_FEWEST_KERNELS", 2)
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.5), nn.Linear(18, 20)
    )
    batch, scale = torch.randn(4, 1, 8, 8), torch.rand(20)

    def outcome(scale):
        monkeypatch.setattr(tracing, "_shared", type(tracing._shared)())  # As in a new process.
        state = pipeline.init_state(
            pipeline.Task(model, lambda m, x: (m(x) * scale).mean()), pipeline.optim.sgd(1.0)
        )
        step, hits = pipeline.jit(pipeline.train_step), counters["aot_autograd"]["autograd_cache_hit"]
        new, _ = step(state, batch)
        assert step.fallback is None
        moves = {name: new.params[name] - param for name, param in state.params.items()}
        return moves, counters["aot_autograd"]["autograd_cache_hit"] - hits

    (first, _), (again, hits), (doubled, stale_hits) = (
        outcome(scale),
        outcome(scale.clone()),
        outcome(2 * scale),
    )
    assert (hits, stale_hits) == (1, 0)
    assert_same(again, first)
    assert_close(doubled, {name: 2 * move for name, move in first.items()})
    assert any("unit_1::kernel" in source.read_text() for source in tmp_path.rglob("*.cpp"))
