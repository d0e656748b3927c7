"""Holds every reader to what remembering needs: evidence of its files, and a result that can be stored."""

import builtins
import contextlib
import dataclasses
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np

from pipeline.data import evidence, readings
from pipeline.data.cache import cache_folder

_SPIED = {
    "read": [(io, "open"), (builtins, "open")],
    "list": [(os, "scandir"), (os, "listdir")],
    "look": [(os, "stat")],
}
_CODE = (sys.prefix, sys.base_prefix, str(Path(evidence.__file__).parents[1]))


def plain(value):
    """Nested lists that are equal only if the values and their types are."""
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.name != "reading"]
        return [type(value), *(plain(getattr(value, name)) for name in fields)]
    if isinstance(value, np.ndarray):
        return [value.dtype, value.shape, value.tobytes()]
    if isinstance(value, dict):
        return [dict, *map(plain, value.items())]
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [type(value) if isinstance(value, tuple) else list, *map(plain, value)]
    return [type(value), value]


@contextlib.contextmanager
def remembering_everything():
    with mock.patch.object(readings, "LEAST_SECONDS", 0), mock.patch.object(evidence, "SETTLE_SECONDS", -1):
        yield


@contextlib.contextmanager
def checking_evidence():
    """Each reading in the block is spied on and stored, and must come back the same. It is then forgotten."""
    collecting, store = evidence.collecting, readings._store

    @contextlib.contextmanager
    def spied():
        with collecting() as collector, _touches() as touched:
            yield collector
        listed = {os.path.realpath(listing.folder) for listing in collector.listings}
        read = set(map(os.path.realpath, collector.stamps))
        known = listed | read | set(map(os.path.realpath, collector.kinds))
        for kind, path in touched:
            real = os.path.realpath(path)
            is_known = real in known or os.path.realpath(Path(path).parent) in listed
            assert {"read": real in read, "list": real in listed, "look": is_known}[kind], (kind, path)

    def stored_and_compared(path, value, types):
        assert value[0].holds()
        assert store(path, value, types)
        recalled = readings._load(path, types)
        assert plain(recalled) == plain(value)
        path.unlink()
        return False

    with (
        remembering_everything(),
        mock.patch.object(evidence, "collecting", spied),
        mock.patch.object(readings, "_store", stored_and_compared),
    ):
        yield


@contextlib.contextmanager
def _touches():
    touched, not_data = set(), (*_CODE, str(cache_folder()))

    def spy(kind, function):
        def call(path=".", *arguments, **options):
            if isinstance(path, str | Path) and not str(path).startswith(not_data):
                touched.add((kind, str(path)))
            return function(path, *arguments, **options)

        return call

    with contextlib.ExitStack() as patches:
        for kind, functions in _SPIED.items():
            for module, name in functions:
                patches.enter_context(mock.patch.object(module, name, spy(kind, getattr(module, name))))
        yield touched
