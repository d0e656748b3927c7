"""Which annotation files a data folder has, and which utterances each split holds."""

import functools
from pathlib import Path
from typing import Any

from pipeline.core.errors import listed
from pipeline.core.task import Request
from pipeline.data.division import Contents, default_file, divide, own_splits
from pipeline.data.files import children, find_path
from pipeline.data.lists import layout_folder
from pipeline.data.records import Tally
from pipeline.data.selection import kinds_to_read
from pipeline.data.splits import (
    in_order,
    kind_of,
    lacks_validation,
    open_splits,
    role_of,
    split_files,
    split_of,
    with_validation,
)
from pipeline.tasks.speech import formats
from pipeline.tasks.speech.annotations import AnnotationReader, Utterance

Splits = dict[str, list[Utterance]]


def is_prompts(path: Path) -> bool:
    return "prompt" in path.stem.lower()


class Corpus:
    """A data folder. `data` is `config.data`."""

    def __init__(self, root: Path, data: Any, reader: AnnotationReader) -> None:
        self._root, self._data, self._reader = root, data, reader
        candidates = functools.cache(_candidates)
        self._candidates = candidates(layout_folder(root, candidates))

    def everything(self) -> list[Utterance]:
        """All of SALMONN's files. Other tools add tables that overlap, so there it is the splits' own."""
        paths = [path for path in self._candidates if formats.suffix_of(path) == ".json"]
        paths = [path for path in paths if self._format_of(path) == formats.SALMONN]
        chosen = split_files(self._root, self._data, []) if paths else self._chosen()
        paths += [file for named in chosen.values() for path in named for file in self._inside(path)]
        if not any(role_of(path, self._root) == "train" for path in paths) and "train" not in chosen:
            paths += [
                path for path in self._candidates if not role_of(path, self._root) and self._format_of(path)
            ]
        if not (paths := list(dict.fromkeys(paths))):
            raise formats.unrecognised(self._root, self._data.format)
        return [one for path in paths for one in self._reader.annotations(path, labelled=True)]

    def splits(self, request: Request, tally: Tally) -> Splits:
        """Only those that the request needs are read."""
        root, data, files = self._root, self._data, self._chosen()
        used = [path for paths in files.values() for path in paths]
        spare = [
            path
            for path in self._candidates
            if path not in used and ("train" in files or self._format_of(path))
        ]
        lacking = open_splits(files, data)
        passed_over = [
            path for path in self._candidates if role_of(path, root) in lacking and path not in used
        ]
        if passed_over and data.format == "auto":
            what = "Tables that are named after a split, but lack a column of paths or of texts"
            tally.add(
                f"{what} (config.data.text_field)",
                listed(path.name for path in passed_over),
                len(passed_over),
            )
        if not (files or spare):
            raise formats.unrecognised(root, data.format)
        if any(role_of(path, root) == "train" for path in passed_over):
            lacking, spare = [], []  # No other file stands in for a training table that cannot be read.
        default = default_file(spare, root) if "train" in lacking else None
        kinds = kinds_to_read(request, lacks_validation([*files, "train"] if default else files, data))
        files = {name: paths if kind_of(name) in kinds else [] for name, paths in files.items()}
        contents = {
            path: Contents(self._reader.annotations(path, labelled=True), {})
            for paths in files.values()
            for path in paths
        }
        if default and ("train" in kinds or not files):
            utterances = self._reader.annotations(default, labelled=True)
            contents[default] = Contents(utterances, own_splits(utterances, self._subset))
        splits = divide(root, data, files, contents, tally, unread=spare)
        held = {one for members in splits.values() for one in members}
        for one in contents[default].items if default in contents else ():
            tally.add("Records that no split holds", one.name, one not in held)
        if lacks_validation(splits, data) and splits["train"]:
            splits = with_validation(splits, data, lambda one: one.id, tally, "Records")
        return {name: members for name, members in splits.items() if members}

    def _chosen(self) -> dict[str, list[Path]]:
        """Each split that no key names takes its file from the first kind that has one."""
        chosen = split_files(self._root, self._data, [])
        for suffixes in ((".json",), (".jsonl",), formats.TABLE_SUFFIXES, ("",)):
            lacking = open_splits(chosen, self._data)
            paths = [
                path
                for path in self._candidates
                if ("" if path.is_dir() else formats.suffix_of(path)) in suffixes
                and role_of(path, self._root) in lacking
                and self._format_of(path)
            ]
            chosen = split_files(self._root, self._data, paths) | chosen
        return in_order(
            {
                split: [file for path in paths for file in self._inside(path)]
                for split, paths in chosen.items()
            }
        )

    def _inside(self, path: Path) -> list[Path]:
        if not path.is_dir() or formats.format_of(path, ""):
            return [path]
        if not (files := list(filter(self._format_of, _candidates(path)))):
            raise formats.unrecognised(path, self._data.format)
        return files

    def _format_of(self, path: Path) -> str | None:
        """None unless it holds annotations that `data.format` admits."""
        name = formats.format_of(path, self._data.text_field)
        return name if self._data.format in ("auto", name) else None

    def _subset(self, utterance: Utterance) -> str:
        """Hugging Face keeps one metadata file for all, and tells the splits by the sound files' folders."""
        return utterance.subset or role_of(utterance.files[0].parent, self._root) or ""


def _candidates(root: Path) -> list[Path]:
    """What may hold annotations: the root's files, those in a split's folder, and LibriSpeech's folders."""
    inside = children(root)
    files = [path for path in inside if formats.is_annotation_file(path) and not is_prompts(path)]
    # Lhotse's recordings are read with their supervisions.
    supervised = any("supervisions" in path.name.lower() for path in files)
    files = [path for path in files if not (supervised and "recordings" in path.name.lower())]
    nested = children(data) if (data := find_path(root, "data")) else []
    for folder in [path for path in (*inside, *nested) if split_of(path.name) and path.is_dir()]:
        named = (
            path
            for path in children(folder)
            if "metadata" in path.name.lower() or "manifest" in path.name.lower()
        )
        files += filter(formats.is_annotation_file, named)
    return files + [path for path in (root, *inside) if path.is_dir() and formats.format_of(path, "")]
