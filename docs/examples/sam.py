"""A step of your own, sharpness-aware minimisation: python docs/examples/sam.py"""

import torch
from torch import Tensor, nn

import pipeline

Batch = dict[str, Tensor]


def sam_step(state: pipeline.TrainState, batch: Batch, radius: float = 0.05) -> pipeline.TrainState:
    """Updates the weights with the gradient at the worst point nearby."""
    grads, aux = pipeline.compute_grads(state, batch)
    scale = radius / (nn.utils.get_total_norm(grads.values()) + 1e-12)
    uphill = {name: param + scale * grads[name] for name, param in state.params.items()}
    sharp_grads, _ = pipeline.compute_grads(state.replace(params=uphill), batch)
    # Nothing has to be undone, and the first `aux` moves BatchNorm's statistics only once.
    return pipeline.apply_grads(state, sharp_grads, aux)


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def rings(size: int) -> Batch:
    points = torch.randn(size, 2)
    return {"x": points, "y": (points.norm(dim=1) > 1.2).long()}


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
state = pipeline.init_state(pipeline.Task(model, loss_fn), pipeline.optim.sgd(0.1, momentum=0.9))
step = pipeline.jit(sam_step, backend="fx")  # One graph. Leave `backend` out to compile it with Inductor.

for _ in range(100):
    state = step(state, rings(64))

test_loss = pipeline.eval_step(state, rings(1000))["loss"]
print(f"test loss {test_loss:.3f}")
