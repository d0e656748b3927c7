"""Arithmetic, comparisons and activations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.scipy import special

from pipeline.interop.jax.lowering.registry import Promotion, rule
from pipeline.interop.jax.lowering.rules.common import quotient, with_gradient_of


def _declare(promote: Promotion, same_name: str, **others: Callable[..., Any]) -> None:
    for name, fn in {**{name: getattr(jnp, name) for name in same_name.split()}, **others}.items():
        rule(name, promote=promote)(lambda *args, _fn=fn: _fn(*args))


_declare(
    "result",
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp exp2 expm1 floor floor_divide fmod "
    "gcd lcm log log10 log1p log2 logaddexp logaddexp2 reciprocal remainder sin sinh sqrt "
    "tan tanh trunc bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift",
    __lshift__=jnp.left_shift,
    __rshift__=jnp.right_shift,
    mul=jnp.multiply,
    neg=jnp.negative,
    rsqrt=lax.rsqrt,
    sigmoid=lax.logistic,
    erf=lax.erf,
    erfc=lax.erfc,
    erfinv=lax.erf_inv,
    lgamma=lax.lgamma,
    special_i0e=lax.bessel_i0e,
    special_i1e=lax.bessel_i1e,
    special_ndtri=special.ndtri,
    special_log_ndtr=special.log_ndtr,
    maximum=jnp.maximum,
    minimum=jnp.minimum,
    fmax=lambda x, y: jnp.where((x >= y) | (y != y), x, y),
    fmin=lambda x, y: jnp.where((x <= y) | (y != y), x, y),
    silu=lambda x: x * lax.logistic(x),
    mish=lambda x: x * jnp.tanh(jax.nn.softplus(x)),
    relu=lambda x: jnp.where(x <= 0, 0, x),
    threshold=lambda x, threshold, value: jnp.where(x <= threshold, value, x),
    threshold_backward=lambda grad, x, threshold: jnp.where(x <= threshold, 0, grad),
    leaky_relu=lambda x, slope: jnp.where(x > 0, x, x * slope),
    hardtanh=lambda x, low, high: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    hardsigmoid=lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, x / 6 + 0.5)),
    hardswish=lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, x, x * (x + 3) / 6)),
)
_declare(
    "common",
    "",
    eq=jnp.equal,
    ne=jnp.not_equal,
    lt=jnp.less,
    le=jnp.less_equal,
    gt=jnp.greater,
    ge=jnp.greater_equal,
)
_declare(
    None,
    "isinf isnan signbit logical_and logical_not logical_or logical_xor angle",
    complex=lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)),
    polar=lambda length, angle: length * jnp.exp(1j * angle),
    _conj_physical=jnp.conj,
)


@rule("add", promote="result")
def _add(x: Any, y: Any, scale: Any = 1, *, alpha: Any = 1) -> Array:
    """The overload for a scalar takes `alpha` by position."""
    return jnp.add(x, _times(_times(y, scale), alpha))


@rule("sub", promote="result")
def _sub(x: Any, y: Any, scale: Any = 1, *, alpha: Any = 1) -> Array:
    return jnp.subtract(x, _times(_times(y, scale), alpha))


def _times(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


@rule("div", promote="result")
def _div(x: Any, y: Any, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return quotient(x, y)
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    if jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        return (x - jnp.fmod(x, y)) // y
    return jnp.trunc(quotient(x, y))


@rule("pow", promote="result")
def _pow(x: Any, exponent: Any) -> Array:
    if isinstance(exponent, int | float) and exponent == 0.5:
        return jnp.sqrt(x)
    whole = isinstance(exponent, float) and exponent.is_integer() and abs(exponent) < 64
    return jnp.power(x, int(exponent) if whole else exponent)


@rule("round", promote="result")
def _round(x: Array, *, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


@rule("sign")
def _sign(x: Array) -> Array:
    return (x > 0).astype(jnp.int8) - (x < 0).astype(jnp.int8)


@rule("abs")
def absolute(x: Array) -> Array:
    """JAX's own has the gradient 1 at 0."""
    return x * jnp.sign(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


@rule("clamp", promote="result")
def _clamp(x: Array, low: Any, high: Any) -> Array:
    x = x if low is None else _clamp_min(x, low)
    return x if high is None else _clamp_max(x, high)


@rule("clamp_min", promote="result")
def _clamp_min(x: Array, low: Any) -> Array:
    share = _share_at_bound(isinstance(low, Array))
    if share == 0.5:
        return jnp.maximum(x, low)
    return jnp.where((x < low if share else x <= low) | (low != low), low, x)


@rule("clamp_max", promote="result")
def _clamp_max(x: Array, high: Any) -> Array:
    share = _share_at_bound(isinstance(high, Array))
    if share == 0.5:
        return jnp.minimum(x, high)
    return jnp.where((x > high if share else x >= high) | (high != high), high, x)


@functools.cache
def _share_at_bound(of_tensor: bool) -> float:
    """How much gradient an element that equals its bound gets: 1 in torch 2.11, later 0 or a half."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(x.clamp(min=x.detach() if of_tensor else 0), x)[0])


@rule("where")
def _where(condition: Array, x: Any, y: Any, *, out: Any) -> Array:
    return jnp.where(condition, jnp.asarray(x, out.dtype), jnp.asarray(y, out.dtype))


@rule("masked_fill")
def _masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, jnp.asarray(value, x.dtype), x)


@rule("gelu", promote="result")
def _gelu(x: Array, *, approximate: str) -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


# The branch that `where` does not take must stay finite, or its gradient of 0 turns into NaN.
@rule("elu", promote="result")
def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


@rule("celu", promote="result")
def _celu(x: Array, alpha: float) -> Array:
    return _elu(x, alpha, 1, 1 / alpha)


@rule("softplus", promote="result")
def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@rule("log_sigmoid_forward", promote="result")
def _log_sigmoid(x: Array, *, out: Any) -> tuple[Array, Array]:
    saved = jnp.exp(-jnp.abs(x)) if out[1].shape == x.shape else jnp.zeros(out[1].shape)
    return jax.nn.log_sigmoid(x), saved


@rule("xlogy", promote="result")
def _xlogy(x: Any, y: Any) -> Array:
    return x * jnp.log(jnp.where((x == 0) & (y <= 0), 1, y))


@rule("digamma", promote="result")
def _digamma(x: Array) -> Array:
    """JAX's derivative of it is wrong below 0, so those values come from the reflection formula."""
    negative = x < 0
    angle = jnp.pi * jnp.where(negative, x % 1, 0.25)
    reflection = jnp.pi * jnp.cos(angle) / jnp.sin(angle)
    return lax.digamma(jnp.where(negative, 1 - x, x)) - jnp.where(negative, reflection, 0)


@rule("polygamma", promote="result")
def _polygamma(order: int, x: Array) -> Array:
    if not order:
        return _digamma(x)
    return jax.jvp(lambda x: _polygamma(order - 1, x), [x], [jnp.ones_like(x)])[1]


@rule("hypot", promote="result")
def _hypot(x: Array, y: Array) -> Array:
    """JAX's own has a wrong gradient where both are the same size."""
    length = lax.stop_gradient(jnp.hypot(x, y))
    return with_gradient_of(x * (x / length) / 2 + y * (y / length) / 2, length)


@jax.custom_jvp
def _cross_entropy(p: Array, target: Array) -> Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-p), -100) - target * jnp.maximum(jnp.log(p), -100)


_cross_entropy.defjvps(
    lambda tangent, _, p, target: tangent * (p - target) / jnp.maximum(p * (1 - p), 1e-12),
    lambda tangent, _, p, target: -tangent * special.logit(p),
)


@rule("binary_cross_entropy", promote="result")
def _binary_cross_entropy(p: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    """A saturated probability has a finite gradient in torch, and none in its decomposition."""
    losses = _cross_entropy(p, target) * (1 if weight is None else weight)
    return (lambda x: x, jnp.mean, jnp.sum)[reduction](losses)
