"""Per-example gradients and an ensemble with torch.func.vmap: python docs/examples/vmap.py"""

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.utils._pytree import tree_map

import pipeline

Batch = dict[str, Tensor]


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def rings(size: int) -> Batch:
    points = torch.randn(size, 2)
    return {"x": points, "y": (points.norm(dim=1) > 1.2).long()}


def new_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))


torch.manual_seed(0)
task = pipeline.Task(new_model(), loss_fn, eval_fn=lambda model, batch: model(batch["x"]).softmax(1))
state = pipeline.init_state(task, pipeline.optim.adam(0.05))

# Per-example gradients: map over batches of one example.
batch = rings(8)
singles = {name: tensor[:, None] for name, tensor in batch.items()}
per_example = vmap(lambda single: pipeline.compute_grads(state, single)[0])(singles)
print("gradient norms", per_example["0.weight"].flatten(1).norm(dim=1))

# An ensemble: a state is a pytree, so several stack into one.
members = [state.replace(params=dict(new_model().state_dict())) for _ in range(4)]
ensemble = tree_map(lambda *leaves: torch.stack(leaves), *members)
batches = [rings(64) for _ in range(60)]
for shared in batches:
    ensemble, metrics = vmap(pipeline.train_step, in_dims=(0, None))(ensemble, shared)

test = rings(1000)
probabilities = vmap(pipeline.eval_step, in_dims=(0, None))(ensemble, test).mean(0)
accuracy = (probabilities.argmax(1) == test["y"]).float().mean()
print(f"members' losses {metrics['loss']}, ensemble accuracy {accuracy:.3f}")
