"""The small files with which Orbax finds its way around a checkpoint of two items, `state` and `meta`."""

import json
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

_HANDLERS = {
    "meta": "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
    "state": "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler",
}
_DICT_KEY = 2
_ARRAY = {"value_type": "np.ndarray", "skip_deserialize": False}


def write(directory: Path, names: Collection[str], meta: Mapping[str, Any]) -> None:
    """Everything but the arrays, whose dotted `names` become the paths in the tree."""
    now = time.time_ns()
    files = {
        "state/_METADATA": {
            "tree_metadata": _leaves(names),
            "use_ocdbt": True,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": None,
        },
        "meta/metadata": meta,
        "_CHECKPOINT_METADATA": {
            "item_handlers": _HANDLERS,
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
            "custom_metadata": {},
        },
    }
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
        # In a bucket, which has no renames, Orbax opens only a folder that holds this file.
        path.with_name("commit_success.txt").touch()


def lists_exactly(directory: Path, names: Collection[str]) -> bool:
    """Whether the list of leaves is there and names these arrays, so that Orbax would find them all."""
    try:
        leaves = json.loads((directory / "state" / "_METADATA").read_bytes())["tree_metadata"]
        return leaves.keys() == (expected := _leaves(names)).keys() and all(
            leaves[path]["key_metadata"] == leaf["key_metadata"]
            and leaves[path]["value_metadata"].items() >= _ARRAY.items()
            for path, leaf in expected.items()
        )
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _leaves(names: Collection[str]) -> dict[str, Any]:
    return {
        str(path): {
            "key_metadata": [{"key": key, "key_type": _DICT_KEY} for key in path],
            "value_metadata": _ARRAY,
        }
        for path in sorted(tuple(name.split(".")) for name in names)
    }
