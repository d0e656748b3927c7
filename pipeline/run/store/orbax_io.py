"""Named tensors and JSON to and from one Orbax directory, with the checks that Orbax leaves out."""

import contextlib
import functools
import json
import logging
import os
import shutil
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline import atomic
from pipeline.core import state_tree
from pipeline.core.errors import InputError, RunError, listed
from pipeline.core.raw import raw_bytes
from pipeline.run.store import damage

FORMAT_VERSION = 1


class DamagedCheckpointError(InputError):
    """Files are missing, cut short or altered."""


def describe(tensor: Tensor) -> dict[str, Any]:
    return {
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "crc32": zlib.crc32(raw_bytes(tensor)),
    }


def write(directory: Path, tensors: Mapping[str, Tensor], meta: Mapping[str, Any]) -> None:
    """Writes `state` and `meta` into a new directory and syncs them. After a failure, nothing is left."""
    ocp = import_orbax()
    meta = {
        **meta,
        "format_version": FORMAT_VERSION,
        "checksums": {n: describe(t) for n, t in tensors.items()},
    }
    meta = json.loads(json.dumps(meta))
    meta["meta_crc32"] = _json_crc(meta)
    # Orbax refuses arrays without elements; `checksums` holds all there is to know of them.
    tree = state_tree.nest({name: _to_numpy(tensor) for name, tensor in tensors.items() if tensor.numel()})
    items = ocp.args.Composite(state=ocp.args.StandardSave(tree), meta=ocp.args.JsonSave(meta))
    try:
        with (
            plain_path(directory.parent) as parent,
            ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as saver,
        ):
            saver.save(parent / directory.name, args=items)
        atomic.sync_tree(directory)
    except (OSError, ValueError) as error:
        for leftover in (directory, directory.with_name(f"{directory.name}.orbax-checkpoint-tmp")):
            shutil.rmtree(leftover, ignore_errors=True)
        full = "No space left" in str(error) or "RESOURCE_EXHAUSTED" in str(error)
        cause = "the disk is full" if full else str(error).splitlines()[0][:200]
        raise RunError(
            f"Could not write a checkpoint in {directory.parent}: {cause}. Earlier checkpoints are whole."
        ) from error


def read_meta(directory: Path) -> dict[str, Any]:
    try:
        meta = json.loads((directory / "meta" / "metadata").read_bytes())
        intact = meta.pop("meta_crc32") == _json_crc(meta)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise DamagedCheckpointError(f"The checkpoint {directory} has no readable meta/metadata.") from error
    except OSError as error:
        raise _unreadable(directory, error) from error
    if not intact:
        raise DamagedCheckpointError(f"The checkpoint {directory} is damaged: its meta fails its checksum.")
    if meta["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{directory} has checkpoint format {meta['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade purestep."
        )
    return meta


def read(directory: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, each checked against its checksum, and the meta."""
    meta = read_meta(directory)
    try:
        arrays = state_tree.unnest(read_tree(directory / "state"))
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        stored = [name for name, entry in meta["checksums"].items() if 0 not in entry["shape"]]
        try:
            proven = damage.is_proven(directory / "state", stored)
        except OSError as cause:
            raise _unreadable(directory, cause) from error
        if not proven:
            raise _unreadable(directory, error) from error
        raise DamagedCheckpointError(
            f"The checkpoint {directory} is damaged: its files are missing, cut short or altered."
        ) from error
    tensors, wrong = {}, []
    for name, expected in meta["checksums"].items():
        if 0 in expected["shape"]:
            tensors[name] = torch.empty(expected["shape"], dtype=getattr(torch, expected["dtype"]))
        elif isinstance(arrays.get(name), np.ndarray):
            tensors[name] = _from_numpy(arrays[name])
        if name not in tensors or describe(tensors[name]) != expected:
            wrong.append(name)
    if wrong:
        raise DamagedCheckpointError(
            f"The checkpoint {directory} is damaged: wrong checksum of {listed(wrong)}."
        )
    return tensors, meta


def _unreadable(directory: Path, error: Exception) -> Exception:
    if isinstance(error, PermissionError):
        return PermissionError(f"No permission to read {directory}.")
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    return RunError(
        f"Could not read the checkpoint {directory} ({cause}). Nothing shows that it is damaged, so it "
        "is left as it is. Try again; if it never reads, move it away to go on from an earlier one."
    )


def read_tree(directory: Path) -> Any:
    """Any Orbax tree, as NumPy arrays, whatever devices wrote it."""
    ocp = import_orbax()
    import jax

    def wanted(leaf: Any) -> Any:
        is_text = isinstance(leaf, ocp.metadata.StringMetadata)
        return ocp.RestoreArgs(restore_type=str if is_text else np.ndarray)

    with plain_path(directory) as path, ocp.PyTreeCheckpointer() as reader:
        layout = reader.metadata(path).item_metadata.tree
        as_numpy = jax.tree.map(wanted, layout)
        return reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))


@functools.cache
def _quieten() -> None:
    # Orbax warns when it reads one item of a checkpoint as a tree of its own.
    logging.getLogger("absl").addFilter(lambda record: "_CHECKPOINT_METADATA" not in record.getMessage())
    previous = sys.unraisablehook

    def hook(event: Any) -> None:
        # When one array fails, the others finish late, and each would print a traceback.
        if event.object is not None or str(event.exc_value) != "Event loop is closed":
            previous(event)

    sys.unraisablehook = hook


def import_orbax() -> Any:
    # JAX would otherwise take three quarters of the GPU's memory as soon as Orbax starts it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Loader workers never touch JAX.
    warnings.filterwarnings("ignore", message=r"os\.fork\(\) was called", category=RuntimeWarning)
    import orbax.checkpoint

    _quieten()
    return orbax.checkpoint


@contextlib.contextmanager
def plain_path(directory: Path) -> Iterator[Path]:
    """An absolute path to the directory without wildcard characters, which Orbax would expand."""
    directory = directory.resolve()
    if not any(character in str(directory) for character in "[]*?"):
        yield directory
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch) / "link"
        link.symlink_to(directory, target_is_directory=True)
        yield link


_SAME_BITS: Sequence[tuple[str, torch.dtype]] = (
    ("bfloat16", torch.int16),
    ("float8_e4m3fn", torch.int8),
    ("float8_e5m2", torch.int8),
)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    import ml_dtypes

    tensor = tensor.detach().cpu()
    for name, carrier in _SAME_BITS:
        if tensor.dtype == getattr(torch, name):
            return tensor.view(carrier).numpy().view(getattr(ml_dtypes, name))
    return tensor.numpy()


def _from_numpy(array: np.ndarray) -> Tensor:
    for name, _ in _SAME_BITS:
        if array.dtype.name == name:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def _json_crc(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
