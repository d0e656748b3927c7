"""One run in PyTorch, Flax and PyTorch again, optimizer included: python docs/examples/flax_round_trip.py"""

from typing import Any

import flax.linen as linen
import jax
import optax
import torch
from torch import Tensor, nn

import pipeline

Batch = dict[str, Tensor]


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def train(state: pipeline.TrainState, batches: list[Batch]) -> pipeline.TrainState:
    for batch in batches:
        state, _ = pipeline.train_step(state, batch)
    return state


torch.manual_seed(0)
batches = [{"x": x, "y": (x.norm(dim=1) > 1.2).long()} for x in torch.randn(30, 64, 2)]
model = nn.Sequential(nn.Linear(2, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 2))
start = pipeline.init_state(pipeline.Task(model, loss_fn), pipeline.optim.adamw(0.01, weight_decay=0.1))

flax_model = linen.Sequential([linen.Dense(32), linen.LayerNorm(epsilon=1e-5), linen.tanh, linen.Dense(2)])
tx = optax.adamw(0.01, weight_decay=0.1)
renames = {"*": "layers_*"}  # torch's layer "0" is Flax's "layers_0".


@jax.jit
def flax_step(variables: Any, opt_state: Any, batch: Any) -> tuple[Any, Any]:
    def loss(variables: Any) -> jax.Array:
        logits = flax_model.apply(variables, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    updates, opt_state = tx.update(jax.grad(loss)(variables), opt_state, variables)
    return optax.apply_updates(variables, updates), opt_state


state = train(start, batches[:10])

variables = pipeline.to_flax(state, renames=renames)
opt_state = pipeline.to_optax(state, tx.init(variables), renames=renames)
for batch in batches[10:20]:
    variables, opt_state = flax_step(variables, opt_state, pipeline.to_jax(batch))
state = pipeline.from_flax(variables, like=state, renames=renames)
state = pipeline.from_optax(opt_state, like=state, renames=renames)

state = train(state, batches[20:])

stayed = train(start, batches)
difference = max((state.params[name] - param).abs().max() for name, param in stayed.params.items())
print(f"step {state.step}: the weights are within {difference:.1e} of a run that never left PyTorch")
