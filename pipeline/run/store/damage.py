"""Tells a damaged Orbax tree from one that cannot be read just now.

Orbax reports a missing file, a failing disk and a shortage of file descriptors alike. So when it fails, the
arrays are read once more through TensorStore, whose errors carry a status and the system's error number.
"""

import errno
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

_DAMAGE_STATUSES = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND", "FAILED_PRECONDITION", "INVALID_ARGUMENT")
_ERROR_NUMBER = re.compile(r"(?:os_error_code='|OS error )(\d+)")  # Its wording depends on the version.


def is_proven(tree: Path, names: Collection[str]) -> bool:
    """Whether a file that holds one of the named arrays is missing, cut short or altered.

    Raises:
        OSError: A file cannot be read for another reason.
    """
    import tensorstore

    try:
        layout = json.loads((tree / "_METADATA").read_bytes())
        listed = {_array_name(entry) for entry in layout["tree_metadata"].values()}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return True
    if listed != set(names):
        return True
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{tree.resolve()}/"}}
    for name in names:
        spec = {"driver": "zarr3" if layout.get("use_zarr3") else "zarr", "kvstore": store, "path": name}
        try:
            tensorstore.open(spec, read=True).result().read().result()
        except ValueError as error:
            for number in map(int, _ERROR_NUMBER.findall(str(error))):
                if number != errno.ENOENT:
                    raise OSError(number, os.strerror(number)) from error
            return str(error).startswith(_DAMAGE_STATUSES)
    return False


def _array_name(entry: Mapping[str, Any]) -> str | None:
    """The name in one entry of Orbax's list of leaves, or None if it is not as Orbax writes ours."""
    value, keys = entry["value_metadata"], entry["key_metadata"]
    is_array = value["value_type"] == "np.ndarray" and value["skip_deserialize"] is False
    return (
        ".".join(key["key"] for key in keys)
        if is_array and all(key["key_type"] == 2 for key in keys)
        else None
    )
