"""Tells a damaged checkpoint from one that cannot be read just now, by the error that reading it gave."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.core.errors import InputError, RunError

_DAMAGE_STATUSES = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND", "FAILED_PRECONDITION", "INVALID_ARGUMENT")
_ERROR_NUMBER = re.compile(r"(?:os_error_code='|OS error )(\d+)")  # Its wording depends on the version.


class DamagedCheckpointError(InputError):
    """Files are missing, cut short or altered."""


def files_damaged(directory: Path) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"The checkpoint {directory} is damaged: its files are missing, cut short or altered."
    )


@contextlib.contextmanager
def explaining_read_errors(directory: Path) -> Iterator[None]:
    """TensorStore raises a ValueError for everything, with a status and the system's error number in it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise _unreadable(directory, error) from error
    except ValueError as error:
        for number in map(int, _ERROR_NUMBER.findall(str(error))):
            if number != errno.ENOENT:
                raise _unreadable(directory, OSError(number, os.strerror(number))) from error
        if str(error).startswith(_DAMAGE_STATUSES):
            raise files_damaged(directory) from error
        raise _unreadable(directory, error) from error


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _unreadable(directory: Path, error: Exception) -> Exception:
    if isinstance(error, PermissionError):
        return PermissionError(f"No permission to read {directory}.")
    return RunError(
        f"Could not read the checkpoint {directory} ({cause_of(error)}). Nothing shows that it is damaged, "
        "so it is left as it is. Try again; if it never reads, move it away to go on from an earlier one."
    )
