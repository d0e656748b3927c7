"""Builds a graph's C++ kernels in a few translation units, where Inductor would use one for each.

A step has dozens of small kernels. The compiler spends nine tenths of its time on each in reading the same
header and in linking, even with the header precompiled.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from unittest import mock

from torch._inductor import async_compile
from torch._inductor.codecache import CppPythonBindingsCodeCache

_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>"
_FEWEST_KERNELS = 12  # Fewer would not repay another reading of the header.


@dataclass(frozen=True)
class _Kernel:
    argument_types: Sequence[str]
    source: str


class _Unit(CppPythonBindingsCodeCache):
    """Its one function takes a kernel's number, and that kernel's arguments as a tuple."""

    cache: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    extra_parse_arg = """
        struct Tuple {{
            PyObject* items;
            template <typename T> T get(size_t n) {{ return parse_arg<T>(items, n); }}
        }};
        template <> inline Tuple parse_arg<Tuple>(PyObject* args, size_t n) {{
            return Tuple{{PyTuple_GET_ITEM(args, n)}};
        }}
    """

    @classmethod
    def _get_uncompiled_header(cls, device: str) -> None:
        """Precompiling the header would take longer than it saves."""


def _source(kernels: Sequence[_Kernel]) -> str:
    bodies, cases = [], []
    for number, kernel in enumerate(kernels):
        body = kernel.source.replace(_HEADER, "").replace('extern "C"', "")
        types = (kind.replace("const ", "") for kind in kernel.argument_types)
        arguments = ", ".join(f"tuple.template get<{kind}>({place})" for place, kind in enumerate(types))
        bodies.append(f"namespace unit_{number} {{\n{body}\n}}")
        cases.append(f"case {number}: return unit_{number}::kernel({arguments});")
    entry = "template <typename T> void kernel(int64_t number, T tuple) { switch (number) {"
    return "\n".join([_HEADER, *bodies, entry, *cases, "} }\n"])


def _bound(entry: Callable[[int, tuple[Any, ...]], None], number: int) -> Callable[..., None]:
    return lambda *arguments: entry(number, arguments)


class _Gathering(async_compile.AsyncCompile):
    """A generated module names its kernels one by one, and then waits for all of them."""

    def cpp_pybinding(self, argtypes: list[str], source_code: str) -> Any:
        if _HEADER in source_code and source_code.count("#include") == 1:
            return _Kernel(argtypes, source_code)
        return super().cpp_pybinding(argtypes, source_code)

    def wait(self, scope: dict[str, Any]) -> None:
        names = [name for name, value in scope.items() if isinstance(value, _Kernel)]
        count = min(async_compile.get_compile_threads(), -(-len(names) // _FEWEST_KERNELS))
        units = [names[first::count] for first in range(count)]
        started = [
            _Unit.load_pybinding_async(
                ["int64_t", "Tuple"],
                _source([scope[name] for name in unit]),
                submit_fn=self.submit if count > 1 else None,
                extra_flags=["-w"],  # The header alone draws thousands of warnings.
            )
            for unit in units
        ]
        for unit, finish in zip(units, started, strict=True):
            entry = finish()
            scope.update({name: _bound(entry, number) for number, name in enumerate(unit)})
        super().wait(scope)


@contextlib.contextmanager
def gathering() -> Iterator[None]:
    """Applies to the modules that Inductor generates, or loads from its cache, meanwhile."""
    with mock.patch.object(async_compile, "AsyncCompile", _Gathering):
        yield
