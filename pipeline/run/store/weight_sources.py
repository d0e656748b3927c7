"""Finds and reads the weights that a path names: a run, a checkpoint, another library's folder or a file."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.interop import weight_files
from pipeline.interop.weight_files import Weights
from pipeline.run.config import config_files
from pipeline.run.store import any_orbax, checkpoints, orbax_io, records
from pipeline.run.store.checkpoints import Checkpoint
from pipeline.run.store.frozen import read as read_frozen
from pipeline.run.store.rundir import RunDir

_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".msgpack")


def read_weights(path: Path, part: str) -> Weights:
    if path.is_file():
        return weight_files.read(path, part)
    if not path.is_dir():
        raise InputError(f"There are no weights at {path}: it does not exist.")
    path = _whole(path)
    if not _is_ours(path):
        saved = next((path / name for name in weight_files.HUB_FILES if (path / name).is_file()), None)
        return weight_files.read(saved, part) if saved else _from_orbax(path, part)
    checkpoint = checkpoints.find(RunDir(path), "best") if _is_run(path) else checkpoints.read(path)
    if checkpoint is None:
        raise InputError(f"{path} has no good checkpoint yet.")
    return _from_checkpoint(checkpoint, part)


def run_config(path: Path) -> Mapping[str, Any] | None:
    """The stored config of the run that `path` is, or is a checkpoint of."""
    path = _whole(path)
    run = RunDir(path) if _is_run(path) else _run_around(path)
    if run is None or not path.is_dir():
        return None
    with contextlib.suppress(InputError):  # Its weights can be read without its config.
        return records.read_record(run)["config"]
    return None


def carried_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a stored config has for its `weight_keys`."""
    values = config_files.flatten(stored)
    return {key: values[key] for key in stored.get("weight_keys", ()) if key in values}


def _whole(path: Path) -> Path:
    return path.parent if path.name in ("state", "checkpoints") and _is_ours(path.parent) else path


def _is_run(path: Path) -> bool:
    run = RunDir(path)
    if run.config.is_file():
        return run.checkpoints.exists() or run.assets.exists()
    return any(_has_checksums(run.checkpoint(step)) for step in run.steps())


def _has_checksums(path: Path) -> bool:
    meta = path / "meta" / "metadata"
    return meta.is_file() and b'"checksums"' in meta.read_bytes()


def _run_around(checkpoint: Path) -> RunDir | None:
    run = RunDir.holding(checkpoint)
    return run if checkpoint.resolve().parent == run.checkpoints and _is_run(run.path) else None


def _is_ours(path: Path) -> bool:
    # A damaged checkpoint of a run must fail its checksums, not pass as another program's tree.
    return _is_run(path) or bool(_run_around(path)) or _has_checksums(path)


def _from_checkpoint(checkpoint: Checkpoint, part: str) -> Weights:
    stored = checkpoint.meta["checksums"]
    parts = ["params", "ema"] if any(name.startswith("ema.") for name in stored) else ["params"]
    if part and part not in parts:
        raise InputError(f"{checkpoint.path} has no part {part!r}. It has {' and '.join(parts)}.")
    fields = ("ema.",) if part == "ema" else ("params.", "buffers.")
    tensors, _ = orbax_io.read(checkpoint.path, {name for name in stored if name.startswith(fields)})
    trained = {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
    frozen = read_frozen(checkpoint.path, checkpoint.meta)
    weights = Weights(
        str(checkpoint.path),
        trained | frozen,
        unstored={name: entry for name, entry in checkpoint.meta["frozen"].items() if name not in frozen},
        notes=("These are the raw weights; the part 'ema' has their averages.",)
        if "ema" in parts and not part
        else (),
    )
    if (run := _run_around(checkpoint.path)) is None:
        return weights
    stored = run_config(run.path) or {}
    return dataclasses.replace(
        weights,
        task=stored.get("task", ""),
        assets=records.read_assets(run),
        settings=carried_settings(stored),
    )


def _from_orbax(path: Path, part: str) -> Weights:
    path = _latest_step(path)
    items = [path] if _is_tree(path) else sorted(filter(_is_tree, path.iterdir()))
    if not items:
        files = sorted(file.name for file in path.iterdir() if file.suffix.lower() in _FILE_SUFFIXES)
        hint = f" Name one of its files: {listed(files)}." if files else ""
        raise InputError(f"{path} is neither a run directory nor an Orbax checkpoint.{hint}")
    trees = {item.name: _read_tree(item) for item in items}
    # A lone item's name says nothing, unless it is the part that was asked for.
    lone = len(items) == 1 and (items == [path] or part.partition(".")[0] not in trees)
    return weight_files.find_weights(trees[items[0].name] if lone else trees, part, str(path))


def _is_tree(path: Path) -> bool:
    return (path / "_METADATA").is_file()


def _latest_step(path: Path) -> Path:
    """The folder of a CheckpointManager holds steps such as 100, or checkpoint_100."""
    numbered = {child: child.name.rpartition("_")[2] for child in path.iterdir() if child.is_dir()}
    steps = {child: int(number) for child, number in numbered.items() if number.isdecimal()}
    saved = [child for child in steps if (child / "_CHECKPOINT_METADATA").exists()]
    return path if _is_tree(path) or not saved else max(saved, key=steps.__getitem__)


def _read_tree(path: Path) -> Any:
    try:
        tree = any_orbax.read_tree(path)
    except (MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise InputError(
            f"The Orbax checkpoint {path} is damaged, or cannot be read just now: {str(error).strip():.200}"
        ) from error
    return weight_files.as_tensors(tree, path.name)
