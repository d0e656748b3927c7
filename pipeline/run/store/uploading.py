"""Keeps a run's mirror up to date, on a thread of its own, so that a slow link never holds up training."""

import contextlib
import json
import logging
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from pipeline.core.errors import InputError
from pipeline.core.parallel import DataParallel
from pipeline.run.store import damage, json_files, mirror, records
from pipeline.run.store.mirror import ROOT, Mirror, Upload
from pipeline.run.store.rundir import RunDir

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 300.0
LAST_ATTEMPTS = 3
"""How often a run that is ending tries before it gives up."""


@contextlib.contextmanager
def mirroring(run: RunDir, config: ConfigDict, group: DataParallel) -> Iterator["Uploader | None"]:
    """Rank 0's uploader, if the config names a mirror. At the end, it uploads what is still missing."""
    if not (config.checkpoint.mirror and group.is_main):
        yield None
        return
    uploader = Uploader(run, Mirror(config.checkpoint.mirror), config.checkpoint.keep)
    try:
        yield uploader
        uploader.flush()
    except KeyboardInterrupt:
        raise
    except BaseException:
        if uploader.started:  # A start that was refused leaves the mirror as it was.
            uploader.flush()
        raise
    finally:
        uploader.stop()


class Uploader:
    """After a failure it warns, and tries again with ever longer pauses."""

    def __init__(self, run: RunDir, destination: Mirror, keep: int) -> None:
        self._copier = _Copier(run, destination, keep)
        self._run, self._mirror = run, destination
        self._changed = threading.Condition()
        self._asked = self._served = self._failures = 0
        self._hurries = self._stopped = self.started = False
        self._thread = threading.Thread(target=self._serve, name="mirror", daemon=True)

    @property
    def reading(self) -> Path | None:
        """The checkpoint that is being uploaded."""
        return self._copier.reading

    def wake(self) -> None:
        """Says that the run directory has changed."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            if not self.started:
                self.started = True
                self._thread.start()

    def flush(self) -> None:
        """Blocks until the mirror is up to date. If a few more attempts fail, it warns and stops for good."""
        with self._changed:
            self._hurries, limit = True, self._failures + LAST_ATTEMPTS
            self.wake()
            self._changed.wait_for(
                lambda: self._stopped or self._served == self._asked or self._failures >= limit
            )
            self._hurries = False
            if not self._stopped and self._served != self._asked:
                log.warning(
                    "The mirror %s is behind %s. Run the same command again to upload the rest.",
                    *(self._mirror, self._run),
                )
                self.stop()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _serve(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopped or self._served != self._asked)
                if self._stopped:
                    return
                asked = self._asked
            try:
                self._copier.catch_up()
            except _TakenError as error:
                log.warning("%s Nothing more is uploaded.", error)
                self.stop()
            except Exception as error:  # Each of fsspec's backends has errors of its own.
                log.warning(
                    "Could not upload to %s (%s). Trying again.", self._mirror, damage.cause_of(error)
                )
                self._pause(pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            else:
                if pause != FIRST_PAUSE_SECONDS:
                    log.info("The mirror %s is up to date again.", self._mirror)
                with self._changed:
                    self._served, pause = asked, FIRST_PAUSE_SECONDS
                    self._changed.notify_all()

    def _pause(self, seconds: float) -> None:
        """Counts a failure and waits. `flush` cuts the wait down to the shortest."""
        with self._changed:
            self._failures += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._stopped, FIRST_PAUSE_SECONDS)
            self._changed.wait_for(lambda: self._stopped or self._hurries, seconds - FIRST_PAUSE_SECONDS)


class _TakenError(Exception):
    """The mirror belongs to another run, or to a later start of this one."""


class _Copier:
    """Copies what the mirror lacks. After an error, the next call goes on from the file that failed."""

    def __init__(self, run: RunDir, destination: Mirror, keep: int) -> None:
        self._run, self._mirror, self._keep = run, destination, keep
        self._start, self._claimed = uuid.uuid4().hex, False
        self._uploads: dict[Path, Upload] = {}
        self._sent: dict[str, tuple[int, int]] = {}
        """The size and modification time that each file had when it was uploaded."""
        self.reading: Path | None = None

    def catch_up(self) -> None:
        self._claim()
        self._send_small_files()
        while path := self._most_needed():
            try:
                self.reading = self._run.path / path
                self._send_checkpoint(path)
            finally:
                self.reading = None
            self._prune()
        self._prune()  # The run may have removed a checkpoint that it had spared for its upload.

    def _claim(self) -> None:
        """Makes sure that this start is the one that mirror.json names, there and in the run directory."""
        try:
            owner = self._mirror.owner()
        except InputError as error:
            raise _TakenError(error) from error
        if owner and owner["start"] == self._start:
            self._claimed = True
            return
        ours = json_files.read_if_whole(self._run.mirror) or {}
        if owner and (self._claimed or owner["run"] != ours.get("run")):
            raise _TakenError(f"Another run has taken the mirror {self._mirror}.")
        self._uploads, self._sent = self._mirror.uploads(), {}
        went_on_elsewhere = owner and owner["start"] != ours.get("start")
        if went_on_elsewhere and mirror.last_step(self._uploads) > max(self._run.steps(), default=-1):
            raise OSError("it has a later checkpoint, which a restart would resume from")
        ours = {"run": ours.get("run", self._start), "start": self._start}
        json_files.write_json(self._run.mirror, ours)
        owner = {**ours, "record": records.read_record(self._run)}
        self._mirror.write(ROOT.mirror.name, json.dumps(owner).encode())
        self._claimed = True

    def _most_needed(self) -> Path | None:
        """Of what the mirror lacks: the frozen weights, the best checkpoint, and then the newest."""
        versions, steps = {}, self._run.steps()
        for path in [ROOT.frozen, *(ROOT.checkpoint(step) for step in reversed(steps))]:
            # Only the last step is ever saved again, so older ones need no second look.
            settled = path in self._uploads and path.name.isdigit() and int(path.name) < min(steps[-2:])
            if not settled:
                with contextlib.suppress(damage.DamagedCheckpointError):  # It is gone, or of no use.
                    versions[path] = mirror.version_of(self._run.path / path)
        best = [ROOT.checkpoint(step) for _, step in versions.values() if step is not None][:1]
        for path in [ROOT.frozen, *best, *versions]:
            if path in versions and (
                path not in self._uploads or self._uploads[path].version != versions[path][0]
            ):
                return path
        return None

    def _send_checkpoint(self, path: Path) -> None:
        source, earlier = self._run.path / path, self._uploads.get(path)
        version, folder = mirror.version_of(source), self._mirror.free_folder(path, earlier)
        files = sorted(file.relative_to(source).as_posix() for file in source.rglob("*") if file.is_file())
        if not any(name.startswith(f"{folder}/") for name in self._sent):
            self._mirror.remove(folder)  # An earlier start may have left something there.
        for name in files:
            self._send(source / name, f"{folder}/{name}")
        self._send_small_files()  # The metrics must have all the rows that the checkpoint counts.
        self._claim()
        if mirror.version_of(source) == version:  # Or else the step was saved again meanwhile.
            upload = Upload(folder, *version, files)
            self._mirror.seal(upload)
            self._uploads[path] = upload
            if earlier:
                self._remove(earlier.folder)

    def _send_small_files(self) -> None:
        for entry in self._run.mirrored_entries():
            for file in sorted(entry.rglob("[!.]*")) if entry.is_dir() else [entry]:
                if file.is_file():
                    self._send(file, file.relative_to(self._run.path).as_posix(), may_grow=True)

    def _send(self, source: Path, name: str, *, may_grow: bool = False) -> None:
        status = source.stat()
        if self._sent.get(name) != (stamp := (status.st_size, status.st_mtime_ns)):
            if may_grow:
                self._mirror.write(name, source.read_bytes())
            else:
                self._mirror.put(source, name)
            self._sent[name] = stamp

    def _prune(self) -> None:
        """Applies `checkpoint.keep`, and removes the remains of uploads that were overtaken."""
        local = self._run.steps()
        steps = sorted(int(path.name) for path in self._uploads if path.name.isdigit())
        steps = [step for step in steps if step <= max(local, default=-1)]
        for step in steps[: -self._keep] if self._keep else []:
            if step not in local and step != self._uploads[ROOT.checkpoint(steps[-1])].best_step:
                del self._uploads[ROOT.checkpoint(step)]
        for folder in self._mirror.step_folders() - {upload.folder for upload in self._uploads.values()}:
            self._remove(folder)

    def _remove(self, folder: str) -> None:
        self._sent = {name: stamp for name, stamp in self._sent.items() if not name.startswith(f"{folder}/")}
        self._mirror.remove(folder)
