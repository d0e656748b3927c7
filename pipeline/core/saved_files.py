"""The refusal of `torch.save`'s legacy format, which newer PyTorch does not read under `weights_only`."""

from pathlib import Path

from pipeline.core.errors import InputError


def refuse_legacy_format(path: Path, error: Exception) -> None:
    """Raises if `error` is `torch.load` declining the format from before PyTorch 1.6."""
    if "not in the zipfile format" in str(error):
        raise InputError(
            f"{path} is damaged, or in the format from before PyTorch 1.6, which this PyTorch cannot read "
            "without running code. With PyTorch 2.14, load it with weights_only=True and save it again."
        ) from None
