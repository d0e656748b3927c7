"""Loads timm and Hugging Face parts by name, and explains a failure in terms of the config."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import InputError, did_you_mean, listed

log = logging.getLogger(__name__)


def timm_name(name: str, key: str) -> str:
    """The name as timm knows it. `key` is the config key that holds it, such as "model.backbone"."""
    import timm

    name = name.removeprefix("timm/")
    if ":" in name:  # "hf-hub:NAME" and "local-dir:PATH" are not listed.
        return name
    known = timm.list_pretrained() if "." in name else timm.list_models()
    if name not in known:
        raise InputError(f"config.{key}={name!r} is not a timm model.{did_you_mean(name, known)}")
    return name


def load_timm(name: str, key: str, *, pretrained: bool, **options: Any) -> Any:
    """`timm.create_model`. Without `pretrained`, the weights are random and nothing is downloaded."""
    import timm

    name = timm_name(name, key)
    with _explaining(name, key, "Check the name and the network."):
        return timm.create_model(name, pretrained=pretrained, **options)


def load_hugging_face(loader: Any, name: str, key: str, **options: Any) -> Any:
    """`loader.from_pretrained` for a hub name or a folder. Code that comes with a model is never run.

    Missing weights get a warning, unless the caller asks for `output_loading_info` to judge them itself.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir() and (name.startswith(("/", ".", "~")) or folder.exists()):
        raise InputError(f"config.{key}={name!r} is not a folder. Give a model's folder or its hub name.")
    remedy = "Give a Hugging Face model's name, and check the network, or give a folder that holds one."
    # Whether a load draws random numbers depends on its files; the other parts' weights must not.
    with _explaining(name, key, remedy), torch.random.fork_rng(devices=[]), _quiet_transformers():
        source = str(folder) if folder.is_dir() else name
        if "output_loading_info" in options or not _loads_weights(loader):
            return loader.from_pretrained(source, trust_remote_code=False, **options)
        model, report = loader.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True, **options
        )
    # Checkpoints of text encoders often lack the pooler, which nothing here uses.
    if missing := sorted(weight for weight in report["missing_keys"] if "pooler." not in weight):
        log.warning("config.%s=%r lacks %s, which start from random values.", key, name, listed(missing, 4))
    return model


def _loads_weights(loader: Any) -> bool:
    return loader.__name__.startswith("AutoModel") or issubclass(loader, torch.nn.Module)


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides the bar for reading weights, and the table of those that a model's other heads would use."""
    from transformers.utils import logging as output

    verbosity, has_bar = output.get_verbosity(), output.is_progress_bar_enabled()
    output.set_verbosity_error()
    output.disable_progress_bar()
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        if has_bar:
            output.enable_progress_bar()


@contextlib.contextmanager
def _explaining(name: str, key: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library on the way to the hub has its own kinds.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"config.{key}={name!r} cannot be loaded: {reason}\n{remedy}") from None
