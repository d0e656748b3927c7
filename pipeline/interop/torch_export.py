"""A model as a `torch.export` file, which runs without its source."""

import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pipeline.core.errors import InputError
from pipeline.interop.model_calls import ModelCall, OpenAxes, most_general


class _Exported(nn.Module):
    def __init__(self, call: ModelCall) -> None:
        super().__init__()
        self.model, self.call = call.model, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def serialize(calls: Sequence[ModelCall]) -> tuple[bytes, OpenAxes]:
    """The content of a .pt2 file, and the axes that it leaves open. `calls` are as for `most_general`."""
    program, axes = most_general(
        calls, _export, lambda program, args, kwargs: program.module()(*args, **kwargs)
    )
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue(), axes


def _export(call: ModelCall, axes: OpenAxes) -> torch.export.ExportedProgram:
    tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in call.tensors]
    shapes = torch.export.ShapesCollection()
    for tensor, named in zip(tensors, axes, strict=True):
        shapes[tensor] = dict.fromkeys(named, torch.export.Dim.DYNAMIC)
    try:
        with torch.no_grad():
            program = torch.export.export(
                _Exported(call), *call.public(tensors), dynamic_shapes=shapes, strict=False
            )
    except Exception as error:  # torch.export raises many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"torch.export cannot trace the model: {reason}") from error
    program.example_inputs = None  # They are the user's data, and would be saved.
    return program
