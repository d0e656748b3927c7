"""The shipped configs. A wheel holds them here; a checkout keeps them in `configs/` at its root."""

from pathlib import Path

_here = Path(__file__).resolve().parent
DIRECTORY = _here if (_here / "base.py").exists() else _here.parents[1] / "configs"
__path__ = [str(DIRECTORY)]
