"""Reading a data folder and dividing its scenes into splits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.files import find_path, folded, list_files, portable
from pipeline.data.records import Tally
from pipeline.data.selection import listed_items
from pipeline.data.splits import (
    count_leaks,
    in_order,
    kind_of,
    lacks_validation,
    split_files,
    split_of,
    with_validation,
)
from pipeline.data.text import read_lines
from pipeline.tasks.sgg import formats
from pipeline.tasks.sgg.scenes import Annotations, Scene, Source

Splits = dict[str, list[Scene]]


@dataclass(frozen=True)
class Corpus:
    """A data folder's scenes, each still in its own file's labels and without its image."""

    format: str
    sources: list[Source]
    """The training split's file comes first."""
    scenes: list[Scene]
    splits: Splits


def read_corpus(root: Path, data: Any, tally: Tally) -> Corpus:
    """Reads `root`, a folder or one annotation file, and finds its splits. `data` is `config.data`."""
    detected = formats.detect(root, data.format)
    if detected is None:
        raise formats.unrecognised(root, data.format)
    name, files = detected
    reader = formats.FORMATS[name]
    folder = root if root.is_dir() else root.parent
    # An annotation file that is named after a split wins over a list of that name.
    chosen = split_files(folder, data, _list_files(root)) | split_files(folder, data, files)

    members = {
        split: (reader.find_fn(path) or [path]) if path.is_dir() else [path]
        for split, path in chosen.items()
        if path.is_dir() or path.suffix.lower() in formats.ANNOTATION_SUFFIXES
    }
    kinds = {path: kind_of(split) for split, paths in members.items() for path in paths}
    parts = {
        path: _marked(reader.read_fn(path, tally), kinds.get(path) or _split_in_name(path, folder))
        for path in dict.fromkeys([*members.get("train", []), *files, *kinds])
    }
    scenes = [scene for part in parts.values() for scene in part.scenes]
    splits = {
        split: [scene for path in members[split] for scene in parts[path].scenes]
        if split in members
        else _select(scenes, chosen[split], tally)
        for split in chosen
    }
    if "train" in members:  # A list may set images of the training file aside.
        listed = {scene for split in chosen.keys() - members.keys() for scene in splits[split]}
        splits["train"] = [scene for scene in splits["train"] if scene not in listed]
    unassigned = [part for part in parts.values() if part.source.split is None]
    splits = in_order(splits | _remaining_splits(unassigned, splits, data))
    return Corpus(name, [part.source for part in parts.values()], scenes, splits)


def complete_splits(corpus: Corpus, data: Any, tally: Tally) -> Splits:
    """The splits as they are trained on and scored, with a validation split carved if there is none."""
    splits = dict(corpus.splits)
    assigned = {scene for scenes in splits.values() for scene in scenes}
    for scene in corpus.scenes:
        if scene not in assigned and len(scene.relations):
            tally.add("Annotated images that no split holds", scene.name)
    train = [scene for scene in splits.pop("train", []) if _has_pair(scene)]
    idle = len(corpus.splits.get("train", [])) - len(train)
    tally.add("Training images left out for having no relation between two boxes", count=idle)
    splits = in_order({"train": train, **splits} if train else splits)
    count_leaks(splits, lambda scene: [scene], tally, "Images of {} that are also trained on")
    if lacks_validation(splits, data):
        return with_validation(splits, data, lambda scene: portable(scene.name).name, tally, "Images")
    return splits


def without_repeats(scenes: Iterable[Scene], tally: Tally) -> list[Scene]:
    """The scenes with each relation once."""
    result = []
    for scene in scenes:
        _, first = np.unique(scene.relations, axis=0, return_index=True)
        tally.add("Repeated relations, scored once", count=len(scene.relations) - len(first))
        result.append(replace(scene, relations=scene.relations[np.sort(first)]))
    return result


def _has_pair(scene: Scene) -> bool:
    return bool((scene.relations[:, 0] != scene.relations[:, 1]).any())


def _named(data: Any) -> set[str]:
    return {split for split in ("train", "val", "test") if data[split].strip()}


def _list_files(root: Path) -> list[Path]:
    folders = filter(None, (root, find_path(root, "splits")))
    return [path for folder in folders for path in list_files(folder, {".txt"}) if path.stem.isalpha()]


def _split_in_name(path: Path, folder: Path) -> str | None:
    """The split that a file was made for, even when `data.val=none` or another file sets it aside."""
    return split_of(str(path.relative_to(folder)))


def _marked(part: Annotations, split: str | None) -> Annotations:
    source = replace(part.source, split=split)
    marked = {scene: replace(scene, source=source) for scene in part.scenes}
    splits = {name: [marked[scene] for scene in scenes] for name, scenes in part.splits.items()}
    return Annotations(source, list(marked.values()), splits)


def _remaining_splits(parts: Sequence[Annotations], chosen: Mapping[str, list[Scene]], data: Any) -> Splits:
    """The splits that no file was chosen for: as the annotations define them, or else all is for training."""
    taken = {scene for scenes in chosen.values() for scene in scenes}
    found: Splits = defaultdict(list)
    for part in parts:
        for split, scenes in (part.splits or {"train": part.scenes}).items():
            if split not in chosen and split not in _named(data):
                found[split].extend(scene for scene in scenes if scene not in taken)
    return {split: scenes for split, scenes in found.items() if scenes}


def _select(scenes: Sequence[Scene], path: Path, tally: Tally) -> list[Scene]:
    """The scenes that a text file lists, one a line, by image name (with or without suffix) or by id."""
    by_name: dict[str, list[Scene]] = defaultdict(list)
    by_id: dict[int | str, list[Scene]] = defaultdict(list)
    for scene in scenes:
        name = portable(folded(scene.name))
        for key in {str(name), name.name, name.stem}:
            by_name[key].append(scene)
        by_id[scene.id].append(scene)
    return listed_items(path, read_lines(path), by_name, tally, "annotated image", by_id)
