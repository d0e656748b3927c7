"""One tensor to one JAX array and back, through DLPack, without losing a bit."""

import os
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from pipeline.core.errors import InputError

# JAX reads this when it first uses a GPU, and would otherwise take three quarters of its memory from torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_NARROWER = {torch.int64: torch.int32, torch.uint64: torch.uint32}
_ENABLE_X64 = 'call jax.config.update("jax_enable_x64", True) first'


def is_array(leaf: Any) -> bool:
    numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
    return numeric or isinstance(leaf, jax.Array)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def jax_dtype(dtype: torch.dtype, name: str) -> Any:
    """The dtype that a tensor's values get in JAX."""
    if not jax.config.jax_enable_x64:
        if dtype in (torch.float64, torch.complex128):
            raise InputError(f"{name} is {dtype}, which JAX would round. Cast it, or {_ENABLE_X64}.")
        dtype = _NARROWER.get(dtype, dtype)
    try:
        return jax.numpy.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise InputError(f"{name} is {dtype}, which JAX does not have.") from None


def torch_dtype(dtype: Any, name: str) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        hint = " Pass jax.random.key_data of it." if dtype.name.startswith("key") else ""
        raise InputError(f"{name} is {dtype.name}, which torch does not have.{hint}")
    return found


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes the narrowing of 64-bit integers, where `dtype` is what the tensor started as."""
    return tensor.to(dtype) if _NARROWER.get(dtype) == tensor.dtype else tensor


def to_array(tensor: Tensor, name: str, *, copy: bool = True) -> Any:
    """A JAX array on the tensor's device. `name` is for messages."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        raise InputError(f"{name} is not a dense tensor on a CPU or CUDA device, so JAX cannot take it.")
    if tensor.is_cuda and jax.default_backend() == "cpu":
        raise InputError(
            f"{name} is on {tensor.device}, but JAX has only the CPU. Install JAX for CUDA and set "
            "JAX_PLATFORMS=cuda,cpu, or move the tensors to the CPU."
        )
    source, dtype = tensor.detach(), torch_dtype(jax_dtype(tensor.dtype, name), name)
    if dtype != source.dtype:
        narrow = source.to(dtype)
        if not torch.equal(narrow.to(source.dtype), source):
            raise InputError(f"{name} holds integers beyond 32 bits, which JAX would wrap: {_ENABLE_X64}.")
        source, copy = narrow, False
    # DLPack's own copy flag still shares memory. It also takes no gaps, repeats or lazy signs, and JAX's
    # GPU runtime takes no pinned host memory as the CPU's.
    if copy or source.is_conj() or source.is_neg() or not _is_dense(source) or source.is_pinned():
        source = torch.empty(source.shape, dtype=dtype, device=source.device).copy_(source)
    return jax.dlpack.from_dlpack(source)


def to_numpy(tensor: Tensor, name: str) -> np.ndarray:
    """A copy with the dtype that `to_array` gives. Unlike that array, it is tied to no device."""
    with jax.ensure_compile_time_eval():
        return np.asarray(to_array(tensor.cpu(), name))


def to_tensor(array: Any, name: str, *, copy: bool = True) -> Tensor:
    """A tensor from a JAX array, on its device, or from a NumPy array or a Python number."""
    if not isinstance(array, jax.Array):
        return _from_numpy(array, name)
    torch_dtype(array.dtype, name)
    if array.is_deleted():
        raise InputError(f"{name} was donated to a JAX function. Use the array that it returned.")
    devices = array.devices()
    if len(devices) > 1 or next(iter(devices)).platform not in ("cpu", "gpu"):
        return _from_numpy(np.asarray(array), name)
    tensor = torch.from_dlpack(array.block_until_ready())
    if not copy:
        return tensor
    owned = tensor.clone(memory_format=torch.contiguous_format)
    if owned.is_cuda:  # JAX may reuse its buffer as soon as `tensor` is gone.
        torch.cuda.current_stream(owned.device).synchronize()
    return owned


def _from_numpy(value: Any, name: str) -> Tensor:
    if not (is_array(value) or isinstance(value, int | float)):
        raise InputError(f"{name} is a {type(value).__name__}, not an array of numbers.")
    array = np.asarray(value)
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype, name), device="cpu")
    if array.size:  # As bytes, because torch does not know NumPy's bfloat16 and float8.
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = array.reshape(-1).view(np.uint8)
    return tensor


def _is_dense(tensor: Tensor) -> bool:
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if tensor.is_cuda:  # XLA's GPU kernels take only the row-major order, from an aligned address.
        return tensor.is_contiguous() and tensor.data_ptr() % 256 == 0
    return tensor.permute(by_stride).is_contiguous()
