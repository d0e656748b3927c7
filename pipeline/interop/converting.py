"""Converters: functions that recognise another project's weights, and restate them for a model here."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.interop.weight_files import Weights


@dataclass(frozen=True)
class Converted:
    """What a converter returns for weights that it recognises."""

    tensors: Mapping[str, Tensor]
    """Under the model's names, and in its shapes."""

    _: KW_ONLY

    settings: Mapping[str, Any] = field(default_factory=dict)
    """Dotted config keys, and the values with which the model computes what the weights were trained for."""
    optional: Sequence[str] = ()
    """Patterns of the model's weights that may be absent, and then stay as the task built them."""
    notes: Sequence[str] = ()
    """Lines for the user, such as what the file was taken for."""


Converter = Callable[[dict[str, Tensor], Mapping[str, Any], Any], Converted | None]
"""(the file's weights, all that `torch.save` put in it, the config) -> None if they are of another kind.

It refuses weights by raising InputError.
"""

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str] | None]]


def convert(source: Weights, converter: Converter, config: Any) -> Weights:
    """The converted weights, or `source` itself if the converter does not recognise it."""
    tensors = {name.removeprefix("module."): tensor for name, tensor in source.tensors.items()}
    try:
        converted = converter(tensors, source.saved, config)
    except InputError as error:
        raise InputError(f"{source.title}: {error}") from error
    except (LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{source.title} cannot be converted, as it lacks a weight or has one of an unexpected shape "
            f"({type(error).__name__}: {error})."
        ) from error
    if converted is None:
        return source
    if not isinstance(converted, Converted):
        raise InputError(
            f"config.init_converter must return a pipeline.Converted or None, not {type(converted)}."
        )
    return dataclasses.replace(
        source,
        tensors=converted.tensors,
        settings=converted.settings,
        optional=converted.optional,
        notes=(*converted.notes, *source.notes),
        outer=None,
    )


def renamed(tensors: Mapping[str, Tensor], rules: Rules) -> dict[str, Tensor]:
    """Applies each (regular expression, replacement) in turn to every name. None drops what matches."""
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            if replacement is not None:
                name = re.sub(pattern, replacement, name)
            elif re.search(pattern, name):
                break
        else:
            if name in result:
                raise InputError(f"Two of its weights would both become {name}.")
            result[name] = tensor
    return result


def joined(tensors: Mapping[str, Tensor], pieces: Sequence[str], whole: str) -> dict[str, Tensor]:
    """Concatenates the weights whose names differ only in which of `pieces` they contain, as `whole`."""
    result = dict(tensors)
    for name in tensors:
        names = [name.replace(pieces[0], piece) for piece in pieces]
        if pieces[0] in name and all(other in result for other in names):
            result[name.replace(pieces[0], whole)] = torch.cat([result.pop(other) for other in names])
    return result


def count_of(tensors: Mapping[str, Tensor], prefix: str) -> int:
    """The length of the module list whose entries' names start with `prefix` and a number."""
    return len({match[1] for name in tensors if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", name))})
