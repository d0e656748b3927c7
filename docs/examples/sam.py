"""A step of your own, sharpness-aware minimisation: python docs/examples/sam.py"""

from typing import Any

import torch
from torch import Tensor, nn

import pipeline

Batch = dict[str, Tensor]


def sam_grads(
    state: pipeline.TrainState, batch: Batch, radius: float = 0.05
) -> tuple[dict[str, Tensor], Any]:
    """The gradients at the worst point near the weights."""
    grads, aux = pipeline.compute_grads(state, batch)
    scale = radius / (nn.utils.get_total_norm(grads.values()) + 1e-12)
    uphill = {name: state.params[name] + scale * grad for name, grad in grads.items()}
    sharp_grads, _ = pipeline.compute_grads(state.replace(params=state.params | uphill), batch)
    # The state is unchanged, so nothing has to be undone. The first `aux` moves BatchNorm's statistics once.
    return sharp_grads, aux


sam_step = pipeline.make_step(sam_grads)  # Task(..., step_fn=sam_step) runs it in the training loop.


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def rings(size: int) -> Batch:
    points = torch.randn(size, 2)
    return {"x": points, "y": (points.norm(dim=1) > 1.2).long()}


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
state = pipeline.init_state(pipeline.Task(model, loss_fn), pipeline.optim.sgd(0.1, momentum=0.9))
# One graph, which updates the state in place. Leave `backend` out to compile it with Inductor.
step = pipeline.jit(sam_step, donate=True, backend="fx")

for _ in range(100):
    state, metrics = step(state, rings(64))

test_loss = pipeline.eval_step(state, rings(1000))["loss"]
print(f"test loss {test_loss:.3f}")
