"""Finds the Python objects that a step can reach, to see what tracing it changed and to undo that."""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn

from pipeline.core.modes import UntraceableError

# The globals and classes of these packages are not searched. Their instances of nn.Module are.
_LIBRARIES = sys.stdlib_module_names | {
    "einops", "flax", "jax", "jaxlib", "numpy", "optax", "peft", "timm", "torch", "torchvision",
    "transformers",
}  # fmt: skip
_MACHINERY = ("pipeline.core", "pipeline.compiler", "pipeline.interop", "_cython", "pybind11")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_RECORDS = (nn.Module, types.SimpleNamespace, collections.UserDict, collections.UserList)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_LRU_CACHE = type(functools.lru_cache(print))
_MAX_ITEMS = 2**12  # A larger container, such as a data set, is compared and restored but not searched.
_MAX_PENDING = 2**18  # The same holds for many small lists that are large together.
_MAX_ARRAY_BYTES = 2**24
_MISSING = object()

Setter = Callable[[Any], None]


class PythonState:
    """A snapshot of all that `roots` reach: attributes, items, closures and the globals that code names."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        """A path such as "model.head.calls" -> the tensor there, or a comparable form of another value."""
        self._undo: list[Callable[[], Any]] = []
        self._iterators: list[tuple[str, Any, Setter]] = []
        self._seen: dict[Any, Any] = {}
        self._pending: collections.deque[tuple[str, Any, Setter | None]] = collections.deque(
            (path, root, None) for path, root in roots.items()
        )
        while self._pending:
            self._visit(*self._pending.popleft())
        tensors = ((path, value) for path, value in self.values.items() if isinstance(value, Tensor))
        self._versions = {path: tensor._version for path, tensor in tensors if not tensor.is_inference()}

    def differences(self, later: "PythonState") -> list[str]:
        """The paths whose values differ. Tensors differ unless they are the same object."""
        paths = {**self.values, **later.values}
        pairs = ((path, self.values.get(path, _MISSING), later.values.get(path, _MISSING)) for path in paths)
        return [path for path, old, new in pairs if not _same(old, new)]

    def overwritten(self) -> list[str]:
        """The paths of the tensors that have been changed in place since the snapshot."""
        return [path for path, version in self._versions.items() if self.values[path]._version != version]

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """Meanwhile, using an iterator stops the trace, because an iterator cannot be wound back."""
        for path, _, put in self._iterators:
            put(_Tripwire(path))
        try:
            yield
        finally:
            for _, iterator, put in self._iterators:
                put(iterator)
            for undo in self._undo:
                undo()

    def _visit(self, path: str, value: Any, put: Setter | None) -> None:
        kind = type(value)  # Unlike `isinstance`, this never wakes a lazy proxy.
        if issubclass(kind, _PLAIN):
            self.values[path] = kind, value
        elif issubclass(kind, Tensor):
            self.values[path] = value
        elif kind is _Tripwire:
            return
        elif issubclass(kind, Iterator) and not issubclass(kind, nn.Module):
            if put:
                self._iterators.append((path, value, put))
        elif self._is_new(id(value), value):
            self._enter(path, value, kind)

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = value  # Kept alive, so that no other object gets its id.
        return True

    def _enter(self, path: str, value: Any, kind: type) -> None:
        if issubclass(kind, dict):
            self._dict(path, value, lambda key: f"{path}[{key!r}]" if type(key) in _PLAIN else None)
        elif issubclass(kind, list | tuple | set | collections.deque):
            self._collection(path, value)
        elif issubclass(kind, _GENERATORS):
            self._generator(path, value)
        elif kind is np.ndarray:
            self._array(path, value)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is functools.partial:
            self._add(path, value.func, value.args, value.keywords)
        elif kind is _LRU_CACHE:
            self._cache(path, value)
        elif issubclass(kind, staticmethod | classmethod | property):
            self._add(path, value.fget if isinstance(value, property) else value.__func__)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._add(path, value.__self__, getattr(value, "__func__", None))
        elif issubclass(kind, type):
            self._class(value)
        if not issubclass(kind, type | types.ModuleType) and (issubclass(kind, _RECORDS) or _is_users(kind)):
            self._instance(path, value, kind)

    def _add(self, path: str, *values: Any) -> None:
        self._pending.extend((path, value, None) for value in values if value is not None)

    def _watch(self, path: str, get: Callable[[], Any], put: Setter, delete: Callable[[], None]) -> Any:
        """Follows one variable. `get` gives `_MISSING` while it is not defined."""
        old = get()

        def undo() -> None:
            if get() is not old:
                delete() if old is _MISSING else put(old)

        self._undo.append(undo)
        if old is not _MISSING:
            self._pending.append((path, old, put))
        return old

    def _attribute(self, path: str, owner: Any, name: str, get: Callable[[], Any]) -> Any:
        return self._watch(path, get, functools.partial(setattr, owner, name), lambda: delattr(owner, name))

    def _dict(self, path: str, items: dict[Any, Any], name: Callable[[Any], str | None]) -> None:
        old = dict(items.items())

        def undo() -> None:
            if not _same_items([*old, *old.values()], [*items, *items.values()]):
                items.clear()
                for key, value in old.items():
                    items[key] = value

        self._undo.append(undo)
        if len(old) > _MAX_ITEMS:
            self.values[path] = hash(tuple(map(id, old.values())))
            return
        for place, (key, value) in enumerate(old.items()):
            self._pending.append(
                (name(key) or f"{path}[{place}]", value, functools.partial(items.__setitem__, key))
            )

    def _collection(self, path: str, items: Any) -> None:
        old = list(items)

        def undo() -> None:
            if not _same_items(old, list(items)):
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(old)

        if not isinstance(items, tuple):
            self._undo.append(undo)
        if len(old) > _MAX_ITEMS or len(self._pending) > _MAX_PENDING:
            self.values[path] = hash(tuple(map(id, old)))
            return
        self.values[f"{path}'s length"] = len(old)
        for place, value in enumerate(old):
            put = functools.partial(items.__setitem__, place) if isinstance(items, list) else None
            self._pending.append((f"{path}[{place}]", value, put))

    def _generator(self, path: str, value: Any) -> None:
        if isinstance(value, random.SystemRandom):
            return
        if isinstance(value, random.Random):
            old, put = value.getstate(), value.setstate
        elif isinstance(value, np.random.RandomState):
            old, put = value.get_state(legacy=False), value.set_state  # type: ignore[assignment]
        else:
            bits = getattr(value, "bit_generator", value)
            old, put = bits.state, functools.partial(setattr, bits, "state")
        with np.printoptions(threshold=sys.maxsize):
            self.values[path] = repr(old)
        self._undo.append(lambda: put(old))

    def _array(self, path: str, array: np.ndarray) -> None:
        if array.flags.writeable and array.nbytes <= _MAX_ARRAY_BYTES:
            old = array.copy()
            self.values[path] = zlib.crc32(old.tobytes())
            self._undo.append(lambda: None if old.tobytes() == array.tobytes() else np.copyto(array, old))

    def _cache(self, path: str, cache: Any) -> None:
        """What an `lru_cache` learns while tracing may be one of the tracer's tensors, so it is forgotten."""
        misses = cache.cache_info().misses
        self._undo.append(lambda: cache.cache_info().misses == misses or cache.cache_clear())
        held = gc.get_referents(cache)
        held += [value for table in held if type(table) is dict for value in table.values()]
        self._add(path, cache.__wrapped__, *(value for value in held if issubclass(type(value), _GENERATORS)))

    def _function(self, fn: types.FunctionType) -> None:
        users = _is_users_module(fn.__globals__.get("__name__"))
        variables = []
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if not users:  # Of a library's wrapper, only the function that it wraps is of interest.
                self._add(name, content if callable(content := _content(cell)) else None)
            elif self._is_new(id(cell), cell):
                path = self._unique(name)
                variables.append(
                    self._attribute(path, cell, "cell_contents", functools.partial(_content, cell))
                )
        if not users:
            return
        self._add(self._unique(fn.__name__), (fn.__defaults__, fn.__kwdefaults__))
        self._dict(fn.__name__, vars(fn), lambda key: f"{fn.__name__}.{key}")
        variables += self._globals(fn.__globals__, _names(fn.__code__, only_globals=True))
        for variable in variables:  # The list grows as modules lead to modules.
            if type(variable) is types.ModuleType and _is_users_module(variable.__name__):
                variables += self._globals(vars(variable), _names(fn.__code__), skip=variables)

    def _globals(self, space: dict[str, Any], names: list[str], skip: Any = ()) -> list[Any]:
        """Follows those of `names` in a module, and returns the modules among them that are not in `skip`."""
        for name in names:
            if self._is_new((id(space), name), None):
                self._watch(
                    f"{space['__name__']}.{name}",
                    functools.partial(space.get, name, _MISSING),
                    functools.partial(space.__setitem__, name),
                    functools.partial(space.__delitem__, name),
                )
        modules = [space[name] for name in names if type(space.get(name)) is types.ModuleType]
        return [module for module in modules if not any(module is other for other in skip)]

    def _unique(self, name: str) -> str:
        """Two closures may have a variable of one name."""
        paths = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        return next(path for path in paths if self._is_new(path, None))

    def _class(self, kind: type) -> None:
        for base in filter(_is_users, kind.__mro__):
            for name in [n for n in vars(base) if n in ("__call__", "__getitem__") or not n.startswith("__")]:
                if self._is_new((id(base), name), None):
                    get = functools.partial(vars(base).get, name, _MISSING)
                    self._attribute(f"{base.__qualname__}.{name}", base, name, get)

    def _instance(self, path: str, value: Any, kind: type) -> None:
        self._add(path, kind)
        attributes = getattr(value, "__dict__", None)
        if issubclass(kind, nn.Module):
            for part in ("_modules", "_parameters", "_buffers"):
                members = vars(value).get(part)  # A TorchScript module keeps them in C++.
                if isinstance(members, dict) and self._is_new(id(members), None):
                    self._dict(path, members, lambda key: f"{path}.{key}")
        if type(attributes) is dict:
            self._dict(path, attributes, lambda key: f"{path}.{key}")
        for base in filter(_is_users, kind.__mro__):
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType:
                    self._attribute(
                        f"{path}.{name}", value, name, functools.partial(getattr, value, name, _MISSING)
                    )


class _Tripwire:
    def __init__(self, path: str) -> None:
        self._path = path

    def _stop(self, *_: Any) -> NoReturn:
        raise UntraceableError(f"it uses the iterator or file {self._path}, and a graph would not")

    __iter__ = __next__ = __getattr__ = _stop


def _is_users(kind: type) -> bool:
    return _is_users_module(kind.__module__)


def _is_users_module(name: Any) -> bool:
    if name == "__main__":
        return True
    return (
        isinstance(name, str) and name.partition(".")[0] not in _LIBRARIES and not name.startswith(_MACHINERY)
    )


@functools.lru_cache(maxsize=2**12)
def _names(code: types.CodeType, only_globals: bool = False) -> list[str]:
    """The global and attribute names in a function, and in the functions defined inside it."""
    own = (
        [op.argval for op in dis.get_instructions(code) if "GLOBAL" in op.opname]
        if only_globals
        else code.co_names
    )
    inner = (_names(value, only_globals) for value in code.co_consts if isinstance(value, types.CodeType))
    return list(dict.fromkeys(itertools.chain(own, *inner)))


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _same(old: Any, new: Any) -> bool:
    if old is new or isinstance(old, Tensor) or isinstance(new, Tensor):
        return old is new
    return bool(old == new)


def _same_items(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(first is second for first, second in zip(old, new, strict=True))
