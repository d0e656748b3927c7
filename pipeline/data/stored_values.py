"""Plain values and dataclasses as JSON and arrays. Reading them back runs no code that the file names.

A list of dataclasses comes back as a sequence that builds each item when it is asked for, so that opening
a large data set costs nothing for each example, and loader processes share its memory.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np

T = TypeVar("T")

_PLAIN = (str, int, float, bool, type(None))
_LEAST_SHARED = 8  # A longer tuple that many items hold, such as a class list, is stored once.
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class LazyList(Sequence[T]):
    def __init__(self, length: int, item_fn: Callable[[int], T]) -> None:
        self._places, self._item_fn = range(length), item_fn

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        places = self._places[index]
        return list(map(self._item_fn, places)) if isinstance(places, range) else self._item_fn(places)


def pack(value: Any, types: Iterable[type]) -> dict[str, np.ndarray]:
    """`types` are the dataclasses and named tuples that may occur beside containers, paths and arrays."""
    packer = _Packer(types)
    packer.add_row(value)
    return {
        "text": np.frombuffer("".join(packer.rows).encode(), np.uint8),
        "ends": np.cumsum([0, *map(len, packer.rows)]),
        "numbers": np.frombuffer(bytes(packer.numbers), np.uint8),
    }


def unpack(arrays: Mapping[str, np.ndarray], types: Iterable[type]) -> Any:
    return _Unpacker(arrays, types).row(len(arrays["ends"]) - 2)


class _Packer:
    """A tuple is a JSON list. Any other container is an object whose only key is its kind."""

    def __init__(self, types: Iterable[type]) -> None:
        self.rows: list[str] = []
        self.numbers = bytearray()
        self._shared: dict[int, int] = {}
        self._types = {kind: _field_names(kind) for kind in types}

    def add_row(self, value: Any) -> int:
        self.rows.append(_dumps(self._encode(value)))
        return len(self.rows) - 1

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _PLAIN else self._encode(value) for value in values]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._types:
            return {kind.__name__: self._each(getattr(value, name) for name in self._types[kind])}
        if kind is tuple and len(value) > _LEAST_SHARED and all(type(item) is int for item in value):
            if id(value) not in self._shared:
                self._shared[id(value)] = self.add_row(list(value))
            return {"shared": self._shared[id(value)]}
        if kind is tuple:
            return self._each(value)
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            start = len(self.numbers)
            self.numbers += value.tobytes()
            return {"array": [value.dtype.str, start, kind is np.ndarray, *value.shape]}
        if kind is list and value and all(map(dataclasses.is_dataclass, value)):
            rows = [_dumps(self._encode(item)) for item in value]
            self.rows += rows
            return {"rows": [len(self.rows) - len(rows), len(rows)]}
        if kind in (list, dict):
            return {kind.__name__: self._each(value.items() if kind is dict else value)}
        if kind in _PLAIN:
            return value
        raise TypeError(f"A {kind.__name__} cannot be stored.")


class _Unpacker:
    def __init__(self, arrays: Mapping[str, np.ndarray], types: Iterable[type]) -> None:
        self._arrays, self._types = arrays, {kind.__name__: kind for kind in types}
        self._shared: dict[int, tuple[int, ...]] = {}

    def row(self, number: int) -> Any:
        start, end = self._arrays["ends"][number : number + 2]
        return self._decode(json.loads(self._arrays["text"][start:end].tobytes()))

    def _each(self, values: list[Any]) -> list[Any]:
        return [value if type(value) in _PLAIN else self._decode(value) for value in values]

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(self._each(value)) if isinstance(value, list) else value
        [(kind, content)] = value.items()
        match kind:
            case "path":
                return Path(content)
            case "array":
                dtype, start, is_array, *shape = content
                array = np.frombuffer(self._arrays["numbers"], dtype, math.prod(shape), start).reshape(shape)
                return array.copy() if is_array else array[()]
            case "shared":
                if content not in self._shared:
                    self._shared[content] = tuple(self.row(content))
                return self._shared[content]
            case "rows":
                return LazyList(content[1], lambda index: self.row(content[0] + index))
            case "list":
                return self._each(content)
            case "dict":
                return dict(self._each(content))
        return self._types[kind](*self._each(content))


def _field_names(kind: Any) -> Sequence[str]:
    return (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    )
