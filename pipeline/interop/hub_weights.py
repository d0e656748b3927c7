"""Which weights of a Hugging Face model can be read again from the hub, and so need not be stored."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.interop.states import same_bits

Origin = dict[str, str]
"""`model` and `commit` on the hub, the `file` there and the `key` in it, and the `dtype` to convert to."""

_FIRST_VALUES = 16


def outermost_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The transformers models in `module` that no other holds, each with the prefix of its weights' names."""
    # A program that has such a model has imported it, and no other should pay for the import.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(module, modeling.PreTrainedModel):
        yield prefix, module
    elif modeling:
        for name, child in module.named_children():
            yield from outermost_models(child, f"{prefix}{name}.")


def find(module: nn.Module, names: Collection[str]) -> dict[str, Origin]:
    """The origins of those weights among `names` that equal, bit for bit, one in the hub's cache.

    A weight that was changed after loading has none. Nor has one from a local folder, which may vanish.
    """
    origins: dict[str, Origin] = {}
    for prefix, model in outermost_models(module):
        weights = {prefix + name: weight.detach() for name, weight in model.named_parameters()}
        for path in _cached_files(model.name_or_path):
            wanted = {
                name: weight
                for name, weight in weights.items()
                if name in names and name not in origins and weight.numel() and not weight.is_meta
            }
            place = {"model": model.name_or_path, "commit": path.parent.name, "file": path.name}
            for name, key in _equal_keys(path, wanted).items():
                origins[name] = {**place, "key": key, "dtype": str(wanted[name].dtype).removeprefix("torch.")}
    return origins


def fetch(origins: Mapping[str, Origin]) -> dict[str, Tensor]:
    """The weights, from the hub's cache. A file that it lacks is downloaded."""
    by_file = defaultdict(list)
    for name, origin in origins.items():
        by_file[origin["model"], origin["commit"], origin["file"]].append(name)
    weights = {}
    for (model, commit, file_name), names in by_file.items():
        from huggingface_hub import hf_hub_download

        try:
            with safetensors.safe_open(hf_hub_download(model, file_name, revision=commit), "pt") as file:
                for name in names:
                    weights[name] = file.get_tensor(origins[name]["key"]).to(
                        getattr(torch, origins[name]["dtype"])
                    )
        except Exception as error:  # Each library on the way to the hub has its own kinds.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(
                f"The run's frozen weights are in {file_name} of {model}, at commit {commit}, which cannot "
                f"be read from the Hugging Face hub or its cache: {reason}"
            ) from None
    return weights


def _cached_files(name: str) -> list[Path]:
    """The weight files of each downloaded commit of the model, the latest download first."""
    from huggingface_hub import constants

    if not name or Path(name).exists():
        return []
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    files = [path for path in snapshots.glob("*/*.safetensors") if path.is_file()]
    return sorted(files, key=lambda path: (-path.parent.stat().st_mtime, path))


def _equal_keys(path: Path, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Weight name -> a key of the file with its values. Peft and transformers alter the names."""
    if not weights:
        return {}
    dtypes, shapes = (
        {weight.dtype for weight in weights.values()},
        {weight.shape for weight in weights.values()},
    )
    try:
        with safetensors.safe_open(path, "pt") as file:
            candidates = defaultdict(list)
            for key in file.keys():  # noqa: SIM118
                part = file.get_slice(key)
                if (shape := torch.Size(part.get_shape())) in shapes:
                    start = part[:_FIRST_VALUES] if shape else file.get_tensor(key)
                    for dtype in dtypes:
                        candidates[shape, _first_values(start.to(dtype))].append(key)
            found = {}
            for name, weight in weights.items():
                keys = candidates[weight.shape, _first_values(weight)]
                equal = (key for key in keys if same_bits(file.get_tensor(key).to(weight.dtype), weight))
                if key := next(equal, None):
                    found[name] = key
            return found
    except (OSError, safetensors.SafetensorError):  # A damaged download is no place to leave weights.
        return {}


def _first_values(tensor: Tensor) -> tuple[float, ...]:
    return tuple(tensor.flatten()[:_FIRST_VALUES].tolist())
