"""Reading a data folder, giving its classes one numbering, and dividing its samples into splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.files import find_path, folded, list_files, portable
from pipeline.data.records import Tally
from pipeline.data.selection import listed_items
from pipeline.data.splits import (
    in_order,
    lacks_validation,
    named_files,
    split_files,
    split_of,
    with_validation,
)
from pipeline.data.text import read_lines
from pipeline.tasks.grounding import formats
from pipeline.tasks.grounding.samples import Annotations, Category, ClassList, Sample

Splits = dict[str, list[Sample]]


@dataclass(frozen=True)
class Corpus:
    format: str
    categories: list[Category]
    samples: list[Sample]
    splits: Splits
    notes: list[str]


def read_corpus(root: Path, data: Any, trained: Sequence[Category], tally: Tally, *, whole: bool) -> Corpus:
    """Reads `root`, a folder or one annotation file.

    Args:
        data: `config.data`.
        trained: The classes of the run that is being opened, if any.
        whole: Reads every annotation file, and looks for no splits.
    """
    folder = root if root.is_dir() else root.parent
    named = named_files(folder, data)
    given = {path: formats.find(path) for path in named.values() if not _is_list(path)}
    found = formats.find(root)
    name = data["format"]
    if name == "auto":
        name = next((name for options in (*given.values(), found) for name in options), name)
    # A captioned file has categories too, and may be read for them.
    files = found.get(name) or (found.get("mdetr", []) if name == "coco" else [])
    if not (files or given):
        raise formats.unrecognised(root, data["format"])
    format_of = dict.fromkeys(files, name)
    inside = {}
    for path, options in given.items():
        own = name if name in options or not options or data["format"] == "coco" else next(iter(options))
        inside[path] = options.get(own, [path])
        format_of |= dict.fromkeys(inside[path], own)
        if own == "auto" or (path.is_dir() and own not in options):
            raise formats.unrecognised(path, data["format"])

    chosen = named
    if not whole:
        lists = split_files(folder, data, _list_files(root))
        chosen = in_order(lists | split_files(folder, data, [path for path in files if path != folder]))
    members = {split: inside.get(path, [path]) for split, path in chosen.items() if not _is_list(path)}
    spare = [path for path in files if not any(path in paths for paths in members.values())]
    if not whole and "train" in members and len(members) == len(chosen):
        for path in spare:
            tally.add("Annotation files that no split uses", path.name)
        spare = []
    paths = dict.fromkeys([*(path for paths in members.values() for path in paths), *spare])
    categories, parts = _unify({path: formats.read(path, format_of[path], tally) for path in paths}, trained)
    samples = [sample for part in parts.values() for sample in part]

    splits = {split: [sample for path in paths for sample in parts[path]] for split, paths in members.items()}
    selected = {
        split: _select(samples, path, tally) for split, path in chosen.items() if split not in members
    }
    set_aside = {sample for split, part in selected.items() if split != "train" for sample in part}
    if "train" not in selected:
        unnamed = [path for path in spare if path == folder or not split_of(str(path.relative_to(folder)))]
        pool = splits.get("train", [sample for path in unnamed for sample in parts[path]])
        splits["train"] = [sample for sample in pool if sample not in set_aside]
    splits = in_order(
        {split: part for split, part in (splits | selected).items() if part or split != "train"}
    )
    others = [other for other in found if other not in format_of.values() and data["format"] == "auto"]
    notes = [f"{root} also holds {' and '.join(others)}; config.data.format chooses."] if others else []
    return Corpus(name, categories, samples, splits, notes)


def complete_splits(corpus: Corpus, data: Any, tally: Tally) -> Splits:
    """The splits as they are trained on and scored, with a validation split carved if there is none."""
    splits = dict(corpus.splits)
    used = {sample for samples in splits.values() for sample in samples}
    for sample in corpus.samples:
        tally.add("Annotated images that no split holds", sample.name, int(sample not in used))
    if lacks_validation(splits, data):
        return with_validation(splits, data, _photograph, tally, "Examples")
    return splits


def _photograph(sample: Sample) -> str:
    """The same for all captions of an image, and for Roboflow's augmented copies of it."""
    return portable(sample.name).name.partition(".rf.")[0]


def _unify(
    parts: Mapping[Path, Annotations], trained: Sequence[Category]
) -> tuple[list[Category], dict[Path, list[Sample]]]:
    """One class list for all files, and the samples with their labels in it."""
    listed = [category for part in parts.values() if part.lists_classes for category in part.categories]
    loose = [category for part in parts.values() if not part.lists_classes for category in part.categories]
    classes, known = ClassList(listed), ClassList(trained)
    # Data that has no class list, and no class that is new, is asked for all that the run was trained on.
    if not listed and all(category.name in known for category in loose):
        classes = known
    for category in sorted(loose, key=lambda category: folded(category.name)):
        classes.add(category.name)
    everything, unified = tuple(range(len(classes.categories))), {}
    for path, part in parts.items():
        positions = np.array([classes.add(category.name) for category in part.categories], np.int64)
        asked = tuple(positions.tolist()) if part.lists_classes else everything
        unified[path] = [
            sample if sample.caption else replace(sample, labels=positions[sample.labels], classes=asked)
            for sample in part.samples
        ]
    return classes.categories, unified


def _is_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".txt"


def _list_files(root: Path) -> list[Path]:
    """train.txt and the like; not VOC's lists for one class, such as cat_train.txt."""
    folders = (
        find_path(root, "ImageSets/Main"),
        find_path(root, "ImageSets"),
        find_path(root, "splits"),
        root,
    )
    for folder in filter(None, folders):
        lists = [path for path in list_files(folder, {".txt"}) if path.stem.isalpha() and split_of(path.stem)]
        if lists:
            return lists
    return []


def _select(samples: Sequence[Sample], path: Path, tally: Tally) -> list[Sample]:
    """The samples of the images that a text file lists, one a line, with or without folder and suffix."""
    by_stem: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        own_file = sample.source.suffix.lower() == ".xml"
        by_stem[folded(sample.source.stem if own_file else portable(sample.name).stem)].append(sample)
    groups = {stem: [stem] for stem in by_stem}
    stems = listed_items(path, read_lines(path), groups, tally, "annotated image")
    return [sample for stem in stems for sample in by_stem[stem]]
