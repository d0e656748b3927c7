"""Reads a tree that another program saved. Only this needs Orbax itself, and with it JAX."""

import contextlib
import functools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def read_tree(directory: Path) -> Any:
    """Any Orbax tree, as NumPy arrays, whatever devices wrote it."""
    ocp = _import_orbax()
    import jax

    def wanted(leaf: Any) -> Any:
        is_text = isinstance(leaf, ocp.metadata.StringMetadata)
        return ocp.RestoreArgs(restore_type=str if is_text else np.ndarray)

    with _plain_path(directory) as path, ocp.PyTreeCheckpointer() as reader:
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


def _import_orbax() -> Any:
    # JAX would otherwise take three quarters of the GPU's memory as soon as Orbax starts it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Loader workers never touch JAX.
    warnings.filterwarnings("ignore", message=r"os\.fork\(\) was called", category=RuntimeWarning)
    import orbax.checkpoint

    _quieten()
    return orbax.checkpoint


@contextlib.contextmanager
def _plain_path(directory: Path) -> Iterator[Path]:
    """An absolute path to the directory without wildcard characters, which Orbax would expand."""
    directory = directory.resolve()
    if not any(character in str(directory) for character in "[]*?"):
        yield directory
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch) / "link"
        link.symlink_to(directory, target_is_directory=True)
        yield link
