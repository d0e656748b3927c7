"""Mixed precision, and float16's dynamic loss scale."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
INITIAL_SCALE = 2.0**15
MAX_SCALE = 2.0**24
GROWTH_INTERVAL = 2000


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    dtype = DTYPES[precision]
    if dtype is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=True)


def without_callers_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Only the state's precision decides a step's arithmetic, even when the caller is inside `autocast`."""
    if not torch._C._is_any_autocast_enabled():
        return contextlib.nullcontext()
    return _autocast_off(device.type)


@contextlib.contextmanager
def _autocast_off(device_type: str) -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast(device_type, enabled=False):
        # Autocast forgets the weights that it has cast only on leaving its outermost block.
        depth = torch.autocast_increment_nesting()
        for _ in range(depth):
            torch.autocast_decrement_nesting()
        try:
            yield
        finally:
            for _ in range(depth - 1):
                torch.autocast_increment_nesting()


def wide(tensor: Tensor) -> Tensor:
    """A 16-bit tensor in float32, where small changes are not lost to rounding. Any other as it is."""
    return tensor.float() if tensor.itemsize < 4 and tensor.is_floating_point() else tensor


def init_loss_scale(precision: str, device: torch.device) -> dict[str, Tensor]:
    if precision != "fp16":
        return {}
    return {
        "scale": torch.tensor(INITIAL_SCALE, dtype=torch.float32, device=device),
        "good_steps": torch.zeros((), dtype=torch.int32, device=device),
    }


def adjust_loss_scale_(loss_scale: dict[str, Tensor], overflowed: Tensor, applied: Tensor) -> None:
    """Halves the scale after an overflow, and doubles it after a long run of updates without one."""
    scale = loss_scale["scale"]
    good_steps = torch.where(overflowed, 0, loss_scale["good_steps"] + applied)
    grow = good_steps >= GROWTH_INTERVAL
    scale.copy_(torch.where(overflowed, scale / 2, torch.where(grow, scale * 2, scale)).clamp(1, MAX_SCALE))
    loss_scale["good_steps"].copy_(torch.where(grow, 0, good_steps))
