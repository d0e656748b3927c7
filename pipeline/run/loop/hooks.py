"""Runs a task's hooks after a step, and takes what they log."""

import logging
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.compiler.jit import Jitted
from pipeline.core import rng, state_tree
from pipeline.core.errors import InputError
from pipeline.core.sharding import evaluating, gather_state, shard_state
from pipeline.core.state import TrainState
from pipeline.core.task import Audio
from pipeline.data import order
from pipeline.run.logs.logbook import Logbook
from pipeline.run.logs.writers import Media
from pipeline.run.loop import pictures
from pipeline.run.store.rundir import RunDir

logger = logging.getLogger(__name__)

SPLIT = "hook"


class HookLog:
    """What a hook gets as `log`: `log("name", value)`, `log({"name": value})` or `log(name=value)`.

    A value is a number, text, an `Audio`, or a picture: a PIL image, or a tensor [channels, height, width]
    or an array [height, width, channels] of bytes or of numbers from 0 to 1.
    """

    def __init__(self) -> None:
        self.numbers: dict[str, float] = {}
        self.media: dict[str, Media] = {}

    def __call__(
        self, name: str | Mapping[str, Any] | None = None, value: Any = None, /, **named: Any
    ) -> None:
        for key, item in {**({name: value} if isinstance(name, str) else name or {}), **named}.items():
            is_array = isinstance(item, Tensor | np.ndarray | np.generic)
            if key in ("step", "split"):
                raise InputError(
                    f"A hook logged the name {key!r}, which every row has already. Choose another."
                )
            if isinstance(item, numbers.Real) or (is_array and item.ndim < 2 and np.prod(item.shape) == 1):
                self.numbers[key] = float(item.item() if is_array else item)
            elif isinstance(item, Image.Image | Audio | str):
                self.media[key] = item
            elif is_array and item.ndim in (2, 3):
                self.media[key] = _as_picture(item)
            else:
                raise InputError(
                    f"A hook logged {key!r}, which is no number, text, sound or picture: {item!r:.80}"
                )


def run_due(
    state: TrainState, step: int, step_fn: Jitted, run: RunDir, logbook: Logbook | None
) -> TrainState:
    """The state after the hooks that are due at `step`. They run on every process; rank 0's log is kept."""
    due = [(place, hook) for place, hook in enumerate(state.task.hooks) if step % hook.every == 0]
    if not due:
        return state
    log, group = HookLog(), state.settings.parallel
    for place, hook in due:
        # Sharded weights stand for whole ones, which may not fit on the device.
        whole = state if group.weights_sharded else gather_state(state)
        key = ("hook", int(state.rng), step, place)
        # All processes draw alike, so that a hook that adds noise keeps their weights equal.
        with (
            rng.seeded(rng.derive_seed(*key), state.device),
            order.generators_seeded(*key),
            step_fn.watching(whole),
            evaluating(whole),
        ):
            result = hook.fn(whole, log)
        if result is not None:
            changed = _checked(result, whole)
            state = shard_state(changed) if group.sharded else changed
    if logbook:
        if log.numbers:
            logbook.scalars(step, SPLIT, log.numbers)
        for name, item in log.media.items():
            logbook.media(step, f"{SPLIT}/{name}", item)
            if isinstance(item, Image.Image):
                pictures.save_picture(item, run.pictures, f"{SPLIT}_{name}")
            elif isinstance(item, str):
                logger.info("step %d  %s: %s", step, name, item)
    return state


def _checked(result: Any, given: TrainState) -> TrainState:
    """A copy of the hook's state, whose tensors share no memory: the next step overwrites them."""
    if not isinstance(result, TrainState):
        raise InputError(f"A hook must return a TrainState or None, not a {type(result).__name__}.")
    same_frozen = all(result.frozen.get(name) is weight for name, weight in given.frozen.items())
    same_static = all(
        getattr(result, name) is getattr(given, name) for name in ("task", "optimizer", "settings")
    )
    if int(result.step) != int(given.step) or not (same_frozen and same_static):
        raise InputError(
            "A hook must keep the state's step, frozen weights, task, optimizer and settings, since a "
            "resumed run could not restore a change to them."
        )
    with torch.no_grad():
        return state_tree.with_tensors(given, state_tree.named_tensors(result), "The hook's state")


def _as_picture(values: Tensor | np.ndarray) -> Image.Image:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.permute(1, 2, 0) if values.ndim == 3 else values
        values = (values if values.dtype == torch.uint8 else values.float()).numpy()
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4):
        raise InputError(f"A hook logged a picture with {values.shape[2]} channels. It needs 1, 3 or 4.")
    if values.dtype != np.uint8:
        values = (np.nan_to_num(values).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.ndim == 3 and values.shape[2] == 1 else values)
