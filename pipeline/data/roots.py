"""The folder that a task reads: `--data`, `data.root`, or its generated demo data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline import atomic
from pipeline.core.errors import InputError
from pipeline.core.task import Request
from pipeline.data.cache import cache_folder
from pipeline.data.files import existing_path


def data_root(
    config: Any, request: Request, demo_name: str, write_demo: Callable[[Path], None] | None
) -> Path:
    """With no folder named, the demo's, which `write_demo` fills on first use. None if there is no demo."""
    if request.data is not None:
        return existing_path(request.data, "--data")
    if config.data.root:
        return existing_path(config.data.root, "config.data.root")
    if write_demo is None:
        raise InputError("config.data.root is empty. Name the data's folder: --config.data.root=PATH")
    return ensure_folder(cache_folder(config.data.cache_dir) / "demo" / demo_name, write_demo)


def ensure_folder(folder: Path, write: Callable[[Path], None]) -> Path:
    """The folder, written by `write` if it is missing. It appears whole or not at all."""
    if folder.is_dir():
        return folder
    try:
        with atomic.replacing(folder, durable=False) as partial:
            write(partial)
    except OSError as error:
        if not folder.is_dir():  # Or else another process was faster.
            raise InputError(
                f"The demo data cannot be written to {folder}: {error.strerror}. Set config.data.cache_dir."
            ) from None
    return folder
