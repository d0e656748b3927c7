"""A scene graph run trains on in JAX, sharded over four devices, and then goes back to main.py.

python main.py --config=configs/sgg.py --workdir=runs/scenes --config.train.steps=100
python docs/examples/sgg_on_four_devices.py runs/scenes 100
python main.py --config=configs/sgg.py --workdir=runs/scenes --config.train.steps=300
"""

import sys
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

import pipeline

jax.config.update("jax_num_cpu_devices", 4)  # Before JAX's first computation. Accelerators need no such line.


def train_in_jax(state: pipeline.TrainState, batches: Any, devices: list[Any]) -> Any:
    mesh = jax.make_mesh((len(devices),), ("rows",), (jax.sharding.AxisType.Auto,), devices=devices)

    def by_first_axis(array: jax.Array) -> NamedSharding:
        divides = array.ndim > 0 and len(array) % mesh.size == 0
        return NamedSharding(mesh, PartitionSpec("rows") if divides else PartitionSpec())

    tree = pipeline.to_jax(state)  # Weights, moments and averages are all split the same way.
    layout = jax.tree.map(by_first_axis, tree)
    tree = jax.device_put(tree, layout)
    step = jax.jit(pipeline.as_jax_step(state), out_shardings=(layout, None), donate_argnums=0)
    for batch in map(pipeline.to_jax, batches):
        tree, metrics = step(tree, jax.device_put(batch, jax.tree.map(by_first_axis, batch)))
        print(f"step {tree['step']}: loss {metrics['loss']:.4f}")
    return tree


if __name__ == "__main__":
    run = pipeline.reopen(sys.argv[1])
    tree = train_in_jax(run.state, run.batches(int(sys.argv[2])), jax.devices())
    run.save(pipeline.from_jax(tree, like=run.state))
