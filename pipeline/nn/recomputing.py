"""Activation checkpointing that leaves a module's weights under their own names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_activations(model: nn.Module, *kinds: type) -> None:
    """Makes each layer of these classes keep only its inputs, and run again in the backward pass.

    Hugging Face's own switch acts only in training mode, which a frozen model with adapters is never in.
    """
    for layer in model.modules():
        if isinstance(layer, kinds):
            layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
