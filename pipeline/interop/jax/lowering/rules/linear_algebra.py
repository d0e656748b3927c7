"""Matrix products, solvers, distances and Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pipeline.interop.jax.lowering.registry import rule
from pipeline.interop.jax.lowering.rules.common import pull_back
from pipeline.interop.jax.lowering.rules.reductions import vector_norm

rule("mm.default", "bmm.default", "mv", "dot")(lambda x, y: jnp.matmul(x, y))


@rule("addmm.default", "baddbmm.default", "addmv")
def _add_product(bias: Array, x: Array, y: Array, *, beta: Any, alpha: Any) -> Array:
    product = jnp.matmul(x, y) if alpha == 1 else alpha * jnp.matmul(x, y)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@rule("_trilinear")
def _trilinear(*args: Any) -> Array:
    """`bilinear` and its gradients: three tensors, the axes that each lacks, and the axes to sum."""
    tensors, lacking, summed = args[:3], args[3:6], args[6]
    axes = range(tensors[0].ndim + len(lacking[0]))
    first, second, third, kept = ([axis for axis in axes if axis not in gone] for gone in (*lacking, summed))
    return jnp.einsum(tensors[0], first, tensors[1], second, tensors[2], third, kept)


@rule("linalg_inv_ex")
def _inverse(x: Array, *, check_errors: bool, out: Any) -> tuple[Array, Array]:
    return jnp.linalg.inv(x), jnp.zeros(out[1].shape)


@rule("linalg_cholesky_ex")
def _cholesky(x: Array, *, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    factor = jnp.linalg.cholesky(x, upper=upper)
    return factor, jnp.isnan(factor).any((-2, -1))


@rule("linalg_solve_triangular")
def _solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool, out: Any) -> Array:
    a, b = jnp.broadcast_to(a, (*out.shape[:-2], *a.shape[-2:])), jnp.broadcast_to(b, out.shape)
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@rule("_cdist_forward")
def _cdist(x: Array, y: Array, degree: float, mode: Any = None) -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], degree, -1, out=x)


@rule("_euclidean_dist")
def _euclidean_dist(x: Array, y: Array) -> Array:
    return _cdist(x, y, 2)


@rule("_cdist_backward")
def _cdist_backward(grad: Array, x: Array, y: Array, degree: float, _: Array, *, out: Any) -> Array:
    return pull_back(lambda x: _cdist(x, y, degree).astype(x.dtype), [jnp.broadcast_to(x, out.shape)], grad)[
        0
    ]


@rule("_pdist_forward")
def _pdist(x: Array, degree: float) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], degree, -1, out=x).astype(x.dtype)


rule("_pdist_backward")(lambda grad, x, degree, _: pull_back(lambda x: _pdist(x, degree), [x], grad)[0])

# torch numbers its scalings: none, by the root of the length, by the length.
_FORWARD, _INVERSE = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")


@rule("_fft_c2c")
def _fft(x: Array, axes: Sequence[int], scaling: int, forward: bool) -> Array:
    for axis in axes:
        transform, names = (jnp.fft.fft, _FORWARD) if forward else (jnp.fft.ifft, _INVERSE)
        x = transform(x, axis=axis, norm=names[scaling])
    return x


@rule("_fft_r2c")
def _real_fft(x: Array, axes: Sequence[int], scaling: int, one_sided: bool) -> Array:
    transform = jnp.fft.rfft if one_sided else jnp.fft.fft
    return _fft(transform(x, axis=axes[-1], norm=_FORWARD[scaling]), axes[:-1], scaling, True)


@rule("_fft_c2r")
def _inverse_real_fft(x: Array, axes: Sequence[int], scaling: int, length: int) -> Array:
    return jnp.fft.irfft(_fft(x, axes[:-1], scaling, False), length, axes[-1], _INVERSE[scaling])
