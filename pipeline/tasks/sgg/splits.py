"""Reading a data folder and dividing its scenes into splits."""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data import records
from pipeline.data.division import Contents, divide
from pipeline.data.files import children, find_path, portable
from pipeline.data.lists import find_image_lists, is_list, layout_folder, listed_items
from pipeline.data.lookup import Names
from pipeline.data.records import Tally
from pipeline.data.splits import (
    in_order,
    kind_of,
    lacks_validation,
    open_splits,
    role_of,
    split_files,
    with_validation,
)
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


@dataclass(frozen=True)
class FlatSplits:
    """Splits in a form that can be stored. Scenes share their sources, and splits may share scenes."""

    sources: tuple[Source, ...]
    scenes: tuple[tuple[Any, ...], ...]
    """Each one's fields, with a position in `sources` as the first."""
    members: dict[str, tuple[int, ...]]
    """Positions in `scenes`."""

    @classmethod
    def of(cls, splits: Splits) -> "FlatSplits":
        scenes = {scene: place for place, scene in enumerate(distinct_scenes(splits))}
        sources = tuple(dict.fromkeys(scene.source for scene in scenes))
        others = operator.attrgetter(*(field.name for field in fields(Scene)[1:]))
        rows = tuple((sources.index(scene.source), *others(scene)) for scene in scenes)
        return cls(sources, rows, {name: tuple(scenes[one] for one in splits[name]) for name in splits})

    def unflatten(self) -> Splits:
        scenes = [Scene(self.sources[source], *others) for source, *others in self.scenes]
        return {name: [scenes[place] for place in places] for name, places in self.members.items()}


def distinct_scenes(splits: Splits) -> list[Scene]:
    return list(dict.fromkeys(scene for members in splits.values() for scene in members))


def read_corpus(root: Path, data: Any, tally: Tally) -> Corpus:
    """Reads `root`, a folder or one annotation file, and finds its splits. `data` is `config.data`."""
    detect = functools.cache(lambda path: formats.detect(path, data.format))
    inner, folder = layout_folder(root, detect), root if root.is_dir() else root.parent
    if (detected := detect(inner)) is None:
        raise formats.unrecognised(root, data.format)
    name, files = detected
    places = ([inner, root], [find_path(inner, "splits")])
    lists = list(dict.fromkeys(path for group in places for path in find_image_lists(root, group, files)))
    # An annotation file that is named after a split wins over a list of that name.
    chosen = split_files(folder, data, lists) | split_files(folder, data, files)
    format_of = dict.fromkeys(files, name)
    if data.format == "auto" and all(role_of(path, folder) for path in files):
        more = _in_other_formats(inner, open_splits(chosen, data))
        chosen, format_of = split_files(folder, data, more) | chosen, format_of | more
    for split, paths in chosen.items():
        chosen[split] = []
        for path in paths:
            known = (format_of[path], [path]) if path in format_of and path.is_file() else None
            own, inside = (
                known or (path.is_dir() and formats.detect(path, name)) or detect(path) or (name, [path])
            )
            chosen[split] += inside
            format_of |= {file: own for file in inside if not is_list(file)}

    kinds = {path: kind_of(split) for split, paths in chosen.items() for path in paths if path in format_of}
    parts = {
        path: _marked(
            formats.FORMATS[format_of[path]].read_fn(path, tally), kinds.get(path) or role_of(path, folder)
        )
        for path in dict.fromkeys([*(path for path in kinds if kinds[path] == "train"), *files, *kinds])
    }
    scenes = [scene for part in parts.values() for scene in part.scenes]
    # A file that has a role belongs to that split as a whole.
    contents = {
        path: Contents(part.scenes, {} if part.source.split else part.splits) for path, part in parts.items()
    }
    select = functools.partial(_select, scenes, tally)
    splits = divide(folder, data, chosen, contents, tally, lists=lists, select_fn=select)
    names = " and ".join(dict.fromkeys(format_of[path] for path in parts))
    return Corpus(names, [part.source for part in parts.values()], scenes, splits)


def _in_other_formats(root: Path, lacking: Collection[str]) -> dict[Path, str]:
    """Annotation file -> format, for the files and folders that are named after a split that is lacking."""
    places = [root, *filter(None, [find_path(root, "annotations")])]
    named = [path for place in places for path in children(place) if role_of(path, root) in lacking]
    return {file: name for path in named for file, name in formats.with_relations(path).items()}


def complete_splits(corpus: Corpus, data: Any, tally: Tally) -> Splits:
    """The splits as they are trained on and scored, with a validation split carved if there is none."""
    splits = dict(corpus.splits)
    assigned = {scene.name for scenes in splits.values() for scene in scenes}
    for scene in corpus.scenes:
        if scene.name not in assigned and len(scene.relations):
            tally.add("Annotated images that no split holds", scene.name)
    train = [scene for scene in splits.pop("train", []) if _has_pair(scene)]
    idle = len(corpus.splits.get("train", [])) - len(train)
    tally.add("Training images left out for having no relation between two boxes", count=idle)
    splits = in_order({"train": train, **splits} if train else splits)
    if lacks_validation(splits, data):
        return with_validation(splits, data, lambda scene: portable(scene.name).name, tally, "Images")
    return splits


def without_repeats(scenes: Iterable[Scene], tally: Tally) -> list[Scene]:
    """The scenes with each relation once, where their format scores them so."""
    result = []
    for scene in scenes:
        if scene.source.scores_repeats:
            result.append(scene)
            continue
        _, first = np.unique(scene.relations, axis=0, return_index=True)
        tally.add("Repeated relations, scored once", count=len(scene.relations) - len(first))
        result.append(replace(scene, relations=scene.relations[np.sort(first)]))
    return result


def _has_pair(scene: Scene) -> bool:
    return bool((scene.relations[:, 0] != scene.relations[:, 1]).any())


def _marked(part: Annotations, split: str | None) -> Annotations:
    source = replace(part.source, split=split)
    marked = {scene: replace(scene, source=source) for scene in part.scenes}
    splits = {name: [marked[scene] for scene in scenes] for name, scenes in part.splits.items()}
    return Annotations(source, list(marked.values()), splits)


def _select(scenes: Sequence[Scene], tally: Tally, path: Path) -> list[Scene]:
    """The scenes that a list names, by image name or else by id."""
    names = Names((scene.name, scene) for scene in scenes)
    by_id: dict[int | str, list[Scene]] = defaultdict(list)
    for scene in scenes:
        by_id[scene.id].append(scene)

    def find(name: str) -> list[Scene]:
        return names.find(name) or (by_id.get(records.identifier(name, "a name"), []) if name else [])

    return listed_items(path, find, names.by_stem, tally, "annotated image")
