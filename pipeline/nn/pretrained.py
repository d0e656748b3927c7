"""Loads timm and Hugging Face parts by name, and explains a failure in terms of the config."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from pipeline.core.errors import InputError, did_you_mean, listed

log = logging.getLogger(__name__)

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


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
    if pretrained and not name.startswith("local-dir:"):
        _announce(name, key)
    with _explaining(name, key, "Check the name and the network."):
        return timm.create_model(name, pretrained=pretrained, **options)


def load_hugging_face(loader: Any, name: str, key: str, **options: Any) -> Any:
    """`loader.from_pretrained` for a hub name or a folder. Code that comes with a model is never run.

    A model comes in train mode, as any new module does; a part left in eval mode would train so.
    Missing weights get a warning, unless the caller asks for `output_loading_info` to judge them itself.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir() and (name.startswith(("/", ".", "~")) or folder.exists()):
        raise InputError(f"config.{key}={name!r} is not a folder. Give a model's folder or its hub name.")
    if folder.is_dir():
        remedy = "Give a folder that holds a whole Hugging Face model, or a model's name."
    else:
        remedy = "Give a Hugging Face model's name, and check the network, or give a folder that holds one."
        if _loads_weights(loader):
            _announce(name, key)
    # Whether a load draws random numbers depends on its files; the other parts' weights must not.
    with _explaining(name, key, remedy), torch.random.fork_rng(devices=[]), quiet_transformers():
        source = str(folder) if folder.is_dir() else name
        if not _loads_weights(loader):
            return loader.from_pretrained(source, trust_remote_code=False, **options)
        model, report = loader.from_pretrained(
            source, trust_remote_code=False, **options | {"output_loading_info": True}
        )
    model.train()
    if options.get("output_loading_info"):
        return model, report
    # Checkpoints of text encoders often lack the pooler, which nothing here uses.
    if missing := sorted(weight for weight in report["missing_keys"] if "pooler." not in weight):
        log.warning("config.%s=%r lacks %s, which start from random values.", key, name, listed(missing, 4))
    return model


def _announce(name: str, key: str) -> None:
    """The hub's own progress bars show only on a terminal, and a download can take an hour."""
    log.info("Loading config.%s=%r. Weights that are not in the hub's cache are downloaded first.", key, name)


def _loads_weights(loader: Any) -> bool:
    return loader.__name__.startswith("AutoModel") or issubclass(loader, torch.nn.Module)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides the bar for reading weights, and the table of those that a model's other heads would use.

    The hub's bars for downloads stay, which transformers' `disable_progress_bar` would hide too.
    """
    from transformers.utils import logging as output

    verbosity = output.get_verbosity()
    output.set_verbosity_error()
    hook = output.set_tqdm_hook(
        lambda bar, arguments, options: bar(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        output.set_tqdm_hook(hook)


@contextlib.contextmanager
def _explaining(name: str, key: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library on the way to the hub has its own kinds.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        remedy = _known_remedy(error) or remedy
        raise InputError(f"config.{key}={name!r} cannot be loaded: {reason}\n{remedy}") from None


def _known_remedy(error: BaseException | None) -> str:
    """Transformers raises its own errors from those that tell what happened."""
    if error is None:
        return ""
    if isinstance(error, GatedRepoError):
        return f"The model is gated. Ask for access on its page of the hub, and {_LOG_IN}."
    if isinstance(error, RepositoryNotFoundError):
        return f"The hub shows no model of that name. Check the name; for a private model, {_LOG_IN}."
    if isinstance(error, ImportError):
        return "Install the package that it needs."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space, or set HF_HOME to a folder on another disk."
    return _known_remedy(error.__cause__)
