"""Brings a run back from its mirror, if the mirror is ahead of the run directory."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from pipeline import atomic
from pipeline.core.errors import InputError, RunError
from pipeline.run.store import damage, json_files, mirror
from pipeline.run.store.mirror import ROOT, Mirror, Upload
from pipeline.run.store.records import Record
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)


def catch_up(run: RunDir, url: str, differences_fn: Callable[[Record], list[str]]) -> None:
    """Refuses another run's mirror, and downloads what this run's has beyond the directory's last step.

    Args:
        differences_fn: Given the config.json of the mirror's run, how this run differs from it.
    """
    source = Mirror(url)
    with _reaching(run, source):
        owner = source.owner()
        if owner is None:
            return
        ours = json_files.read_if_whole(run.mirror) or {}
        if ours.get("run") != owner["run"] and run.has_saved():
            raise InputError(
                f"config.checkpoint.mirror={source} is the mirror of another run than {run}. Choose another "
                "URL, or a new --workdir to resume the mirror's run."
            )
        uploads = source.uploads()
        is_ours = ours.get("run") == owner["run"]
        if (uploads or not is_ours) and (changes := differences_fn(owner["record"])):
            raise InputError(
                f"config.checkpoint.mirror={source} holds a run with other settings: {', '.join(changes)}.\n"
                "Undo the change to resume it, or choose another URL."
            )
        if not is_ours or mirror.last_step(uploads) > max(run.steps(), default=-1):
            json_files.write_json(run.mirror, {"run": owner["run"], "start": owner["start"]})
        _download_last(run, source, uploads)


def replace_damaged(run: RunDir, url: str, tried: Collection[int]) -> int | None:
    """Downloads a checkpoint that is later than any left in the directory, and returns its step."""
    source = Mirror(url)
    with _reaching(run, source):
        owner, ours = source.owner(), json_files.read_if_whole(run.mirror) or {}
        if owner and owner["run"] == ours.get("run"):
            skipped = {ROOT.checkpoint(step) for step in tried}
            uploads = {path: upload for path, upload in source.uploads().items() if path not in skipped}
            return _download_last(run, source, uploads)
    return None


@contextlib.contextmanager
def _reaching(run: RunDir, source: Mirror) -> Iterator[None]:
    """A run that has a checkpoint can do without its mirror. Any other would start again from step 0."""
    had_checkpoint = bool(run.steps())
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each of fsspec's backends has errors of its own.
        problem = f"Could not read the mirror {source} ({damage.cause_of(error)})."
        if not had_checkpoint:
            raise RunError(f"{problem} It may hold this run, so nothing was started.") from error
        log.warning("%s The run goes on from %s.", problem, run)


def _download_last(run: RunDir, source: Mirror, uploads: dict[Path, Upload]) -> int | None:
    step = mirror.last_step(uploads)
    if step <= max(run.steps(), default=-1):
        return None
    log.info("Downloading step %d from %s.", step, source)
    for entry in ROOT.mirrored_entries():
        for name in source.files(entry.name):
            source.get(name, run.path)
    if ROOT.frozen in uploads and not run.steps():
        shutil.rmtree(run.frozen, ignore_errors=True)  # A start that never saved may have left other weights.
    best = uploads[ROOT.checkpoint(step)].best_step
    # The last step comes last, so that the next start goes on with a download that was cut short.
    for path in [ROOT.frozen, ROOT.checkpoint(step if best is None else best), ROOT.checkpoint(step)]:
        if path in uploads and not (run.path / path).exists():
            with atomic.replacing(run.path / path) as partial:
                for name in uploads[path].files:
                    with contextlib.suppress(FileNotFoundError):  # The checksums will then tell.
                        source.get(name, partial, under=uploads[path].folder)
    return step
