"""purestep: pure, compiled training steps for PyTorch. Every name here loads on first use."""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "pipeline.core.errors": ("InputError", "RunError"),
    "pipeline.core.task": ("Audio", "Hook", "Loss", "Recurrence", "Request", "Scores", "Table", "Task"),
    "pipeline.core.state": ("TrainState", "init_state"),
    "pipeline.core.guards": ("Guards",),
    "pipeline.core.batches": ("MicroBatches",),
    "pipeline.core.batch_plan": ("BatchPlan",),
    "pipeline.core.gradients": ("compute_grads",),
    "pipeline.core.update": ("apply_grads", "apply_update"),
    "pipeline.core.steps": ("apply_model", "eval_step", "make_step", "one_step", "train_step"),
    "pipeline.compiler.jit": ("jit",),
    "pipeline.core.parallel": ("DataParallel",),
    "pipeline.core.sharding": ("gather_state", "shard_state"),
    "pipeline.interop.jax.trees": ("from_jax", "to_jax"),
    "pipeline.interop.jax.flax_variables": ("from_flax", "to_flax"),
    "pipeline.interop.jax.optax_state": ("from_optax", "to_optax"),
    "pipeline.interop.jax.jax_calls": ("wrap_jax",),
    "pipeline.interop.jax.functions": ("as_jax",),
    "pipeline.interop.jax.step": ("as_jax_step",),
    "pipeline.interop.jax.lowering.registry": ("register_jax_rule",),
    "pipeline.interop.converting": ("Converted",),
    "pipeline.run.store.warm_start": ("load_weights",),
    "pipeline.run.processes.launch": ("init_distributed",),
    "pipeline.run.store.storage": ("restore", "save"),
    "pipeline.run.store.records": ("stored_config",),
    "pipeline.run.logs.writers": ("Writer",),
    "pipeline.run.modes.evaluate": ("evaluate",),
    "pipeline.run.modes.export": ("export",),
    "pipeline.run.modes.find_lr": ("find_lr",),
    "pipeline.run.modes.load": ("load",),
    "pipeline.run.modes.predict": ("predict",),
    "pipeline.run.modes.reopen": ("reopen",),
    "pipeline.run.modes.train": ("train",),
    "pipeline.run.tuning.search": ("tune",),
}
_MODULES = {"optim": "pipeline.optim", "schedules": "pipeline.schedules"}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = importlib.import_module(_MODULES[name])
    elif name in _HOMES:
        value = getattr(importlib.import_module(_HOMES[name]), name)
    else:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
