"""The files at `checkpoint.mirror`: a copy of a run directory on any file system that fsspec knows.

A bucket cannot rename a folder, so a checkpoint counts as whole only once it has a receipt, which lists its
files. The receipt is uploaded last and deleted first.
"""

import contextlib
import json
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import atomic
from pipeline.core.errors import InputError
from pipeline.run.store import orbax_io
from pipeline.run.store.rundir import RunDir

ROOT = RunDir(Path())
"""Gives the names of a run's files, relative to the mirror."""
_RECEIPT = "uploaded.json"
_SPARE = "replaced-"
_STEP_FOLDER = re.compile(rf"{ROOT.checkpoints.name}/({_SPARE})?[0-9]+(?=/)")


@dataclass(frozen=True)
class Upload:
    """A whole checkpoint in the mirror, or the run's frozen weights."""

    folder: str
    version: int
    """The checksum of its meta, which covers all the rest."""
    best_step: int | None
    files: list[str]


class Mirror:
    """Names are relative to its URL. No call here expands wildcards, which could reach another run."""

    def __init__(self, url: str) -> None:
        import fsspec

        try:
            self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"config.checkpoint.mirror={url} cannot be used: {error}") from error
        self._url, self._root = url, root.rstrip("/")
        # fsspec's asynchronous file systems are object stores, where making a folder would make a bucket.
        self._has_folders = not self._fs.async_impl

    def __str__(self) -> str:
        return self._url

    def owner(self) -> dict[str, Any] | None:
        """The content of mirror.json, or None if nothing is there yet. Other files there are refused."""
        owner = self._read_json(ROOT.mirror.name)
        if owner is not None and {"run", "start", "record"} <= owner.keys():
            return owner
        with contextlib.suppress(FileNotFoundError):
            if self._fs.ls(self._root, detail=False):
                raise InputError(
                    f"config.checkpoint.mirror={self} holds files, but no run. Choose another URL."
                )
        return None

    def uploads(self) -> dict[Path, Upload]:
        """The whole ones, by their path in a run directory."""
        whole = {}
        for folder in sorted({*self.step_folders(), ROOT.frozen.name, _SPARE + ROOT.frozen.name}):
            if receipt := self._read_json(f"{folder}/{_RECEIPT}"):
                path = Path(folder)
                whole[path.with_name(path.name.removeprefix(_SPARE))] = Upload(folder, **receipt)
        return whole

    def step_folders(self) -> set[str]:
        """Those that hold a checkpoint, whole or not."""
        matches = map(_STEP_FOLDER.match, self.files(ROOT.checkpoints.name))
        return {match[0] for match in matches if match}

    def files(self, folder: str) -> list[str]:
        """All that are in or under a folder."""
        prefix = f"{self._root}/"
        found = [name.removeprefix(prefix) for name in self._fs.find(prefix + folder)]
        return [name for name in found if not name.endswith("/")]

    def write(self, name: str, content: bytes) -> None:
        self._fs.pipe_file(self._prepared(name), content)

    def put(self, source: Path, name: str) -> None:
        self._fs.put_file(str(source), self._prepared(name))

    def get(self, name: str, folder: Path, under: str = "") -> None:
        """Downloads the file `under`/`name` to `folder`/`name`."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"The mirror {self} names a file outside its run: {name}.")
        with atomic.replacing(folder / name) as partial:
            self._fs.get_file(posixpath.join(self._root, under, name), str(partial))

    def free_folder(self, path: Path, present: Upload | None) -> str:
        """Where `path` goes. A step that was saved again must not overwrite its whole, earlier version."""
        taken = present is not None and present.folder == path.as_posix()
        return (path.with_name(_SPARE + path.name) if taken else path).as_posix()

    def seal(self, upload: Upload) -> None:
        receipt = {"version": upload.version, "best_step": upload.best_step, "files": upload.files}
        self.write(f"{upload.folder}/{_RECEIPT}", json.dumps(receipt).encode())

    def remove(self, folder: str) -> None:
        names = self.files(folder)
        for name in sorted(names, key=lambda name: posixpath.basename(name) != _RECEIPT):
            self._fs.rm_file(f"{self._root}/{name}")
        if self._has_folders and names:
            for path, _, _ in list(self._fs.walk(f"{self._root}/{folder}", topdown=False)):
                self._fs.rmdir(path)

    def _prepared(self, name: str) -> str:
        path = f"{self._root}/{name}"
        if self._has_folders:
            self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return path

    def _read_json(self, name: str) -> dict[str, Any] | None:
        """None if the file is missing or cut short."""
        try:
            value = json.loads(self._fs.cat_file(f"{self._root}/{name}"))
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError):
            return None
        return value if isinstance(value, dict) else None


def last_step(uploads: dict[Path, Upload]) -> int:
    """-1 if there is no checkpoint among them."""
    return max((int(path.name) for path in uploads if path.name.isdigit()), default=-1)


def version_of(checkpoint: Path) -> tuple[int, int | None]:
    """The checksum of a checkpoint's meta, and the best step that it records."""
    meta = orbax_io.read_meta(checkpoint)
    return orbax_io.json_crc(meta), meta.get("progress", {}).get("monitor", {}).get("best_step")
