"""In-place update kernels over lists of tensors.

Each is also a torch operator, so a compiled step holds it as one node: the graph stays small, and
compiled and uncompiled steps share torch's fused optimizer kernels. Scalars arrive as tensors. On the
CPU, reading one is free; elsewhere they stay on the device, and the host never waits.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pipeline.core import modes

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("purestep", "DEF")
_PART_ELEMENTS = 2**18
_SHORT_VECTOR, _JOINED = 2**11, 32


def operator(
    *mutated: str, fake: Callable[..., Any] = lambda *_: None, on_host: bool = False
) -> Callable[[Kernel], Kernel]:
    """Makes a function one node of a traced step.

    Args:
        mutated: The arguments that it overwrites.
        fake: Gives the shapes of its results.
        on_host: It reads values in Python, so a CUDA graph cannot replay it.
    """

    def register(kernel: Kernel) -> Kernel:
        name = kernel.__name__
        tags = (torch.Tag.cudagraph_unsafe,) if on_host else ()
        _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=mutated), tags=tags)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"purestep::{name}", fake, lib=_LIBRARY)
        traced = getattr(torch.ops.purestep, name).default

        @functools.wraps(kernel)
        def call(*args: Any) -> Any:
            return (traced if modes.is_tracing() else kernel)(*args)

        return cast(Kernel, call)

    return register


def _norm_dtype(tensors: list[Tensor]) -> torch.dtype:
    return torch.promote_types(tensors[0].dtype.to_real(), torch.float32)


@operator(fake=lambda tensors: tensors[0].new_empty((), dtype=_norm_dtype(tensors)))
def global_norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of all the elements, in at least float32."""
    wide = [tensor if tensor.itemsize >= 4 else tensor.float() for tensor in tensors]
    norms = (
        [tensor.norm() for tensor in wide] if modes.is_transformed() else torch._foreach_norm(_joined(wide))
    )
    return torch.linalg.vector_norm(torch.stack(list(norms))).to(_norm_dtype(tensors))


def _joined(tensors: list[Tensor]) -> list[Tensor]:
    """A CPU makes one call for each tensor's norm, which for a short vector costs more than copying it.

    Matrices stay apart, because the rounding error of a CPU's norm grows with the tensor's length.
    """
    if not tensors[0].is_cpu:
        return tensors
    short: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        (short if tensor.ndim == 1 and tensor.numel() < _SHORT_VECTOR else others).append(tensor)
    return [*others, *(torch.cat(short[start : start + _JOINED]) for start in range(0, len(short), _JOINED))]


@operator("params", "trace")
def sgd_(
    params: list[Tensor],
    grads: list[Tensor],
    trace: list[Tensor],
    lr: Tensor,
    decay: Tensor | None,
    clip: Tensor | None,
    apply: Tensor,
    momentum: float,
    nesterov: bool,
) -> None:
    """One SGD update with gradients times `clip`, unless `apply` is false. `grads` is only read."""
    if modes.is_transformed():
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            direction = _decayed(_scaled(grad, clip), param, decay)
            if momentum:
                moment = momentum * trace[index] + direction
                direction = direction + momentum * moment if nesterov else moment
                _assign_(trace[index], moment, apply)
            _assign_(param, param - lr * direction, apply)
    elif not _reads_are_free(lr) or apply:
        for part in _parts(params):
            scaled, options = _fused_arguments(params[part], grads[part], lr, decay, clip, apply, False)
            options.update(momentum=momentum, dampening=0.0, nesterov=nesterov, is_first_step=False)
            torch._fused_sgd_(params[part], scaled, trace[part], **options)


@operator("params", "mu", "nu", "nu_max")
def adam_(
    params: list[Tensor],
    grads: list[Tensor],
    mu: list[Tensor],
    nu: list[Tensor],
    nu_max: list[Tensor],
    count: Tensor,
    lr: Tensor,
    decay: Tensor | None,
    clip: Tensor | None,
    apply: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    decoupled: bool,
) -> None:
    """One Adam update, as `sgd_`. `count` is the updates so far; a non-empty `nu_max` means AMSGrad."""
    time = (count + 1).float()
    if modes.is_transformed():
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            grad = _decayed(_scaled(grad, clip), param, None if decoupled else decay)
            first, second = mu[index].lerp(grad, 1 - beta1), nu[index].lerp(grad * grad, 1 - beta2)
            _assign_(mu[index], first, apply)
            _assign_(nu[index], second, apply)
            if nu_max:
                second = torch.maximum(nu_max[index], second)
                _assign_(nu_max[index], second, apply)
            direction = first / (1 - beta1**time) / ((second / (1 - beta2 ** time.double())).sqrt() + eps)
            _assign_(param, param - lr * _decayed(direction, param, decay if decoupled else None), apply)
    elif decoupled and decay is not None and not _reads_are_free(lr) and params[0].itemsize < 4:
        # A separate 16-bit multiplication would round the decay away, so the update is made in float32.
        trees = (params, grads, mu, nu, nu_max)
        for index in range(len(params)):
            wide = [[tensor.float() for tensor in tree[index : index + 1]] for tree in trees]
            arguments: list[Any] = [*wide, count, lr, decay, clip, apply, beta1, beta2, eps, decoupled]
            adam_(*arguments)
            for tree, result in zip(trees, wide, strict=True):
                if result and tree is not grads:
                    tree[index].copy_(result[0])
    elif not _reads_are_free(lr) or apply:
        fused = torch._fused_adamw_ if decoupled else torch._fused_adam_
        for part in _parts(params):
            scaled, options = _fused_arguments(params[part], grads[part], lr, decay, clip, apply, decoupled)
            options.update(beta1=beta1, beta2=beta2, eps=eps, amsgrad=bool(nu_max))
            fused(params[part], scaled, mu[part], nu[part], nu_max[part], [time] * len(scaled), **options)


@operator("averages")
def average_(averages: list[Tensor], values: list[Tensor], weight: Tensor) -> None:
    """Moves each average toward its finite value by the share `weight`; 0 changes nothing."""
    if modes.is_transformed():
        for average, value in zip(averages, values, strict=True):
            average.add_(weight * (value - average))
    elif not weight.is_cpu:
        differences = torch._foreach_sub(values, averages)
        torch._foreach_mul_(differences, weight)
        torch._foreach_add_(averages, differences)
    elif weight:
        torch._foreach_lerp_(averages, values, float(weight))


def copy_if_(targets: list[Tensor], values: list[Tensor], apply: Tensor) -> None:
    if modes.is_tracing() or modes.is_transformed() or not apply.is_cpu:
        for target, value in zip(targets, values, strict=True):
            _assign_(target, value, apply)
    elif apply:
        torch._foreach_copy_(targets, values)


def _reads_are_free(scalar: Tensor) -> bool:
    return scalar.is_cpu


def _assign_(target: Tensor, value: Tensor, apply: Tensor) -> None:
    """Copies `value` where `apply` holds. It selects, because a NaN survives multiplication by zero."""
    target.copy_(torch.where(apply, value, target))


def _scaled(grad: Tensor, clip: Tensor | None) -> Tensor:
    return grad if clip is None else grad * clip


def _decayed(direction: Tensor, param: Tensor, decay: Tensor | None) -> Tensor:
    return direction if decay is None else direction + decay * param


def _parts(params: list[Tensor]) -> Iterator[slice]:
    """A CPU updates a few tensors at a time, so that their clipped gradients are small and stay in cache."""
    start = elements = 0
    for index, param in enumerate(params if params[0].is_cpu else ()):
        if elements >= _PART_ELEMENTS:
            yield slice(start, index)
            start, elements = index, 0
        elements += param.numel()
    yield slice(start, None)


def _fused_arguments(
    params: list[Tensor],
    grads: list[Tensor],
    lr: Tensor,
    decay: Tensor | None,
    clip: Tensor | None,
    apply: Tensor,
    decoupled: bool,
) -> tuple[list[Tensor], dict[str, Any]]:
    # The fused kernels walk raw memory, so a gradient must be laid out as its parameter is.
    grads = [
        grad if grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)
        for param, grad in zip(params, grads, strict=True)
    ]
    if clip is not None and (not clip.is_cpu or float(clip) != 1):
        grads = list(torch._foreach_mul(grads, clip))
    if _reads_are_free(lr):
        return grads, {
            "lr": float(lr),
            "weight_decay": 0.0 if decay is None else float(decay),
            "maximize": False,
        }
    # The fused kernels take the decay only as a Python number, so on a device it is applied here.
    if decay is not None and decoupled:
        torch._foreach_mul_(params, torch.where(apply, 1 - lr * decay, 1))
    elif decay is not None:
        grads = list(torch._foreach_add(grads, torch._foreach_mul(params, decay)))
    return grads, {"lr": lr.float(), "weight_decay": 0.0, "maximize": False, "found_inf": (~apply).float()}
