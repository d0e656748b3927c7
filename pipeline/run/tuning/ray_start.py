"""Starts Ray on this machine's loopback address alone, or joins a cluster."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from pipeline.core.errors import InputError, RunError
from pipeline.run.processes import signals

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output cannot be silenced.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # A trial keeps its own logs.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # The driver derives the metric from a report.
    "TUNE_RESULT_BUFFER_LENGTH": "1",  # A trial must wait for the verdict on each report.
}
# Despite its name it holds on Linux too, where Ray would otherwise look up and bind an outward address.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Keeps other users of the machine out. Ray caches a token, so each start in a process needs the same.
_TOKEN = secrets.token_hex(32)
_CONNECT_SECONDS = 20
_OBJECT_STORE_BYTES = 128 * 2**20  # Only configs and reports pass through it.


def require_ray() -> None:
    if find_spec("ray") is None:
        raise InputError("config.tune.engine=ray needs an extra: pip install 'purestep[ray]'.")


@contextlib.contextmanager
def connected(address: str) -> Iterator[bool]:
    """Yields whether Ray was started here. Ray reads its settings on import, so import it only inside."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():  # By the caller, who also ends it.
        with _environment(**_SETTINGS):
            yield False
        return
    loopback = _LOOPBACK_ONLY if not address or address.startswith(("127.0.0.1:", "localhost:")) else {}
    token = {} if address else {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
    with (
        _environment(**_SETTINGS, **loopback, **token),
        tempfile.TemporaryDirectory(prefix="purestep-ray-") as home,
    ):
        import ray

        try:
            with _handlers_kept():
                _join(address) if address else _start(Path(home))
            yield not address
        finally:
            ray.shutdown()


def _start(home: Path) -> None:
    import ray
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError(
            "Ray was imported before the search, so it would listen on the network. Set "
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before that import, or give config.tune.address."
        )
    # Without this file in its home, Ray asks the metadata services of three clouds where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n", encoding="utf-8")
    with _environment(HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )


def _join(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if address != "auto":  # Ray itself retries for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (ValueError, ImportError) as error:
        raise InputError(f"config.tune.address={address!r} cannot be used: {error}") from error
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise RunError(f"No Ray cluster could be joined at config.tune.address={address}: {error}") from error


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _handlers_kept() -> Iterator[None]:
    """`ray.init` makes SIGTERM end the process at once."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signals.STOP_SIGNALS if in_main}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
