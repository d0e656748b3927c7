"""Reads and writes files of named weights: safetensors, Flax's msgpack, and torch's own, running no code."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pipeline import atomic
from pipeline.core import state_tree
from pipeline.core.errors import InputError, RunError, listed
from pipeline.core.saved_files import refuse_legacy_format

# Where trainers keep the weights among the other things that they save, the likeliest first.
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_STATES = ("variables", "state", "train_state", "default")
_COLLECTIONS = ("params", "batch_stats", "buffers", "frozen")
# Many scripts save their arguments, and a NumPy number such as the best score, in the same file.
_BESIDE_WEIGHTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "parse_config.ConfigParser",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
)
_INDEX_SUFFIX = ".index.json"
# What `save_pretrained` writes, in the order in which transformers looks for it.
HUB_FILES = tuple(
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX_SUFFIX)
)
_METADATA_KEY = "purestep"
_MSGPACK_MAPS = (*range(0x81, 0x90), 0xDE, 0xDF)  # The first byte of a map that is not empty.


@dataclass(frozen=True)
class Weights:
    """Named tensors, and what their source says about them."""

    title: str
    tensors: Mapping[str, Tensor]
    task: str = ""
    assets: Mapping[str, Any] | None = None
    """`Task.assets` of the run that trained them."""
    unstored: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Shapes and checksums of the pretrained weights that a run loads by name."""
    notes: tuple[str, ...] = ()
    outer: "Weights | None" = None
    """The tree one level up: an entry such as "net" may be a layer of the model, and no wrapper."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Config keys, and the values that these weights need."""
    optional: Sequence[str] = ()
    """Patterns of the model's weights that the source need not have."""
    saved: Mapping[str, Any] = field(default_factory=dict)
    """All that `torch.save` put in the file."""


def read(path: Path, part: str) -> Weights:
    """The format is told by the content, whatever the file is called. Only an index is told by its name."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    if path.name.endswith(_INDEX_SUFFIX):
        return _read_shards(path, part)
    if start[8:9] == b"{" and not start.startswith(b"PK\x03\x04"):
        if part:
            raise InputError(f"{path} is a safetensors file, which has no part {part!r}. Leave the part out.")
        return _read_safetensors(path)
    if start and start[0] in _MSGPACK_MAPS:
        return find_weights(_read_msgpack(path), part, str(path))
    if not start.startswith((b"PK\x03\x04", b"\x80")):
        raise InputError(f"{path} is neither a safetensors file nor one that torch.save or Flax wrote.")
    saved = read_saved(path)
    return replace(find_weights(saved, part, str(path)), saved=saved)


def write(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Writes a safetensors file in one step, with `record` as JSON in its metadata."""
    owned, seen = {}, set()
    for name, tensor in tensors.items():  # The format has no way to say that two names are tied.
        tensor = tensor.detach().cpu().contiguous()
        owned[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    try:
        with atomic.replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # The library would leave it readable by its owner alone.
            safetensors.torch.save_file(owned, partial, {"format": "pt", _METADATA_KEY: json.dumps(record)})
            partial.chmod(mode)
    except safetensors.SafetensorError as error:
        raise RunError(f"Could not write {path}: {error}") from error


def find_weights(tree: Any, part: str, title: str) -> Weights:
    """The model's tensors in a saved tree, with notes on where they were and on what else is there."""
    keys = _keys_of(tree, part, title)
    for key in keys:
        tree = tree[key]
    if not isinstance(tree, Mapping):
        raise InputError(f"{title} holds a {type(tree).__name__}, not a dict of named weights.")
    try:
        return _innermost(tree, title, [*map(str, keys)], [], None)
    except RecursionError:
        raise InputError(f"{title} holds dicts that are nested without end.") from None


def _innermost(
    tree: Mapping[Any, Any], title: str, place: list[str], aside: list[str], outer: Weights | None
) -> Weights:
    groups = [key for key, value in tree.items() if isinstance(value, Mapping)]

    def all_but(kept: Collection[str]) -> list[str]:
        return [*aside, *(".".join([*place, str(key)]) for key in tree if key not in kept)]

    if "params" in groups:
        # A Flax TrainState may hold all the variables as its `params`.
        collections = {key: tree[key] for key in _COLLECTIONS if key in groups}
        collections |= tree["params"] if isinstance(tree["params"].get("params"), Mapping) else {}
        return _flattened(collections, title, place, all_but(collections), outer)
    here = _flattened(tree, title, place, aside, outer)
    if wrapper := next((key for key in (*_WRAPPERS, *_STATES) if key in groups), None):
        return _innermost(tree[wrapper], title, [*place, wrapper], all_but([wrapper]), here)
    return here


def _flattened(
    tree: Mapping[Any, Any], title: str, place: list[str], aside: list[str], outer: Weights | None
) -> Weights:
    leaves = state_tree.unnest(tree)
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
    aside = [*aside, *(".".join([*place, name]) for name in leaves if name not in tensors)]
    notes = [f"The weights are those under {'.'.join(place)}."] if place else []
    notes += [f"Left aside: {', '.join(aside)}."] if aside else []
    return Weights(title, tensors, notes=tuple(notes), outer=outer)


def _keys_of(tree: Any, part: str, title: str) -> list[Any]:
    keys = []
    for word in part.split(".") if part else []:
        by_text = {str(key): key for key in tree} if isinstance(tree, Mapping) else {}
        if word not in by_text:
            raise InputError(f"{title} has no part {part!r}. Where {word!r} would be: {listed(by_text, 20)}.")
        keys.append(by_text[word])
        tree = tree[by_text[word]]
    return keys


def _read_safetensors(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            record = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
        task, assets = record.get("task", ""), record.get("assets")
        settings = dict(record.get("settings", {}))
        return Weights(str(path), tensors, task, None if assets is None else dict(assets), settings=settings)
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is a damaged safetensors file: {error}. Copy or download it again."
        ) from error


def _read_shards(index: Path, part: str) -> Weights:
    """Hugging Face's sharded weights: files beside an index, whose `weight_map` names each weight's file."""
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
        paths = {file: index.with_name(file) for file in files.values()}  # This refuses other folders.
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{index} is damaged: it needs a weight_map from names to the files beside it."
        ) from None
    if absent := [file for file, path in paths.items() if not path.is_file() or file.endswith(_INDEX_SUFFIX)]:
        raise InputError(
            f"{index} names {listed(absent)}, which {index.parent} lacks. Download all the files."
        )
    held = {file: read(path, part).tensors for file, path in paths.items()}
    if lost := [f"{name} in {file}" for name, file in files.items() if name not in held[file]]:
        raise InputError(f"{index} expects {listed(lost, limit=4)}. Are its files from different saves?")
    if unnamed := [name for tensors in held.values() for name in tensors if name not in files]:
        raise InputError(
            f"{index} does not name {listed(unnamed, limit=4)}. Are its files from different saves?"
        )
    return Weights(str(index), {name: held[file][name] for name, file in files.items()})


def _read_msgpack(path: Path) -> Any:
    try:
        from flax import serialization
    except ImportError:
        raise InputError(
            f"{path} looks like a msgpack file of Flax. To read it, pip install 'purestep[jax]'."
        ) from None
    try:
        return as_tensors(serialization.msgpack_restore(path.read_bytes()), path.name)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is no msgpack file of Flax: {error}") from error


def as_tensors(node: Any, name: str) -> Any:
    """A tree that a JAX library read, with tensors for its arrays and dicts for its lists."""
    from pipeline.interop.jax import arrays

    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        return {key: as_tensors(child, f"{name}.{key}") for key, child in node.items()}
    return arrays.to_tensor(node, name) if arrays.is_array(node) else node


class _Unread:
    """Stands in for an object that is no weight, so that its own class is never called."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def read_saved(path: Path) -> Any:
    """What `torch.save` wrote, without running its code."""
    stand_ins: list[Any] = [(_Unread, name) for name in _BESIDE_WEIGHTS]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Mapping leaves unread what is not used, which can be gigabytes of optimizer state.
            if zipfile.is_zipfile(path) and path.suffix != ".safetensors":
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            with path.open("rb") as file:  # An open file keeps torch from choosing a reader by the suffix.
                return torch.load(file, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # torch.load raises many kinds.
        refuse_legacy_format(path, error)
        needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if needed or "TorchScript" in str(error):
            raise InputError(
                f"{path} holds more than weights ({needed[1] if needed else 'TorchScript'}), and reading it "
                "could run code. Where you trust it, save it again as torch.save(model.state_dict(), ...)."
            ) from None
        raise InputError(
            f"{path} is damaged, or was not written by torch.save with its default pickle protocol."
        ) from error
