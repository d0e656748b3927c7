"""A model as a folder that transformers loads: a peft adapter if that is enough, or else all its weights."""

import copy
import logging
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError, listed
from pipeline.interop.hub_weights import outermost_models
from pipeline.interop.states import same_bits

log = logging.getLogger(__name__)

_OTHER_FORMATS = "Export to a file that ends in .safetensors, .jax or .pt2."


def write(module: nn.Module, folder: Path) -> str:
    """Fills a new folder, checks it by loading it back, and describes it. It may merge the adapters in."""
    model = _hugging_face_part(module)
    if _is_peft(model) or getattr(model, "_hf_peft_config_loaded", False):
        base = model.get_base_model() if _is_peft(model) else model
        model.save_pretrained(folder)
        if not (fault := _fault(model, folder)):
            return f"a peft adapter for {base.name_or_path}"
        if not _can_merge(model):
            raise InputError(f"The adapter would not give the trained model: {fault}. {_OTHER_FORMATS}")
        log.warning("The adapter alone would not give the trained model, so it is merged in: %s.", fault)
        shutil.rmtree(folder)
        model = model.merge_and_unload()
    model.save_pretrained(folder)
    if fault := _fault(model, folder):
        raise InputError(f"transformers would not load the trained model back: {fault}. {_OTHER_FORMATS}")
    return f"a whole {type(model).__name__}"


def _is_peft(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def _can_merge(model: Any) -> bool:
    """Merging into a tied weight would also change the layer that shares it."""
    if not _is_peft(model) or model.active_peft_config.is_prompt_learning:
        return False
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    adapted = [layer.get_base_layer() for layer in model.modules() if hasattr(layer, "get_base_layer")]
    return all(uses[id(weight)] == 1 for layer in adapted for weight in layer.parameters())


def _hugging_face_part(module: nn.Module) -> Any:
    """The peft or transformers model that holds all of the module's weights."""
    if not any(outermost_models(module)):
        raise InputError(f"A folder is for a Hugging Face model, and this run has none. {_OTHER_FORMATS}")
    model = next(filter(_is_peft, module.modules()), None) or next(outermost_models(module))[1]
    inside = set(map(id, model.state_dict(keep_vars=True).values()))
    weights = module.state_dict(keep_vars=True)
    if outside := [name for name, weight in weights.items() if id(weight) not in inside]:
        raise InputError(
            f"A folder holds one Hugging Face model, and these lie outside the {type(model).__name__}: "
            f"{listed(outside, limit=4)}. {_OTHER_FORMATS}"
        )
    return model


def _fault(model: Any, folder: Path) -> str:
    """How what the libraries load from the folder differs from the model. Empty if it does not."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.seed()  # A weight that no file holds must not come out the same.
            loaded = _weights(_load(model, folder))
    except Exception as error:  # Each library on the way to the hub has its own kinds.
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    trained = _weights(model)
    other = [
        name
        for name in sorted(trained.keys() | loaded.keys())
        if name not in trained
        or name not in loaded
        or not same_bits(loaded[name].to(trained[name].dtype), trained[name])
    ]
    return f"{listed(other, limit=4)} would differ" if other else ""


def _load(model: Any, folder: Path) -> nn.Module:
    if not _is_peft(model):
        return type(model).from_pretrained(folder, dtype=model.dtype)
    base = model.get_base_model()
    # A user also repeats the options that the base was loaded with, such as `num_labels`.
    fresh = type(base).from_pretrained(base.name_or_path, config=copy.deepcopy(base.config), dtype=base.dtype)
    return sys.modules["peft"].PeftModel.from_pretrained(fresh, folder)


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Peft keeps an unused original of each module that it trains whole."""
    return {name: weight for name, weight in model.state_dict().items() if ".original_module." not in name}
