"""Newer PyTorch refuses `torch.save`'s format from before 1.6 under `weights_only`."""

import io
import pickle
from contextlib import nullcontext

import pytest
import torch

from pipeline import InputError


def read_if_torch_reads_the_legacy_format():
    """Otherwise the block must end in our advice to convert the file."""
    file = io.BytesIO()
    torch.save(torch.ones(1), file, _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return pytest.raises(InputError, match=r"before PyTorch 1\.6")
    return nullcontext()
