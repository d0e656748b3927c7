"""Reading a data folder, giving its classes one numbering, and dividing its samples into splits."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.division import Contents, divide, own_splits
from pipeline.data.files import find_path, folded, portable
from pipeline.data.lists import find_image_lists, is_list, layout_folder, listed_items
from pipeline.data.lookup import Names
from pipeline.data.records import Tally
from pipeline.data.splits import (
    in_order,
    lacks_validation,
    named_files,
    open_splits,
    role_of,
    split_files,
    with_validation,
)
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
    given = {path: formats.find(path) for paths in named.values() for path in paths if not is_list(path)}
    find = functools.cache(formats.find)
    inner = root if given else layout_folder(root, find)
    found, name = find(inner), data["format"]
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

    chosen, lists = named, []
    if not whole and name != "yolo":  # Its YAML file gives the splits.
        places = [find_path(inner, place) for place in ("ImageSets/Main", "ImageSets", "splits")]
        lists = find_image_lists(root, [*places, inner, root], files)
        chosen = in_order(split_files(folder, data, lists) | split_files(folder, data, files))
        if data["format"] == "auto" and all(role_of(path, folder) for path in files):
            for other in [other for other in found if other not in (name, "yolo")]:
                more = [path for path in found[other] if role_of(path, folder) in open_splits(chosen, data)]
                chosen = in_order(split_files(folder, data, more) | chosen)
                format_of = dict.fromkeys(more, other) | format_of
    chosen = {
        split: [file for path in paths for file in inside.get(path, [path])]
        for split, paths in chosen.items()
    }

    used = [path for paths in chosen.values() for path in paths]
    needs_rest = whole or "train" not in chosen or any(map(is_list, used))
    paths = dict.fromkeys([*(path for path in used if not is_list(path)), *(files if needs_rest else ())])
    categories, parts = _unify({path: formats.read(path, format_of[path], tally) for path in paths}, trained)
    samples = [sample for part in parts.values() for sample in part]
    contents = {
        path: Contents(part, own_splits(part, lambda one: one.subset)) for path, part in parts.items()
    }
    select = functools.partial(_select, samples, tally)
    counted = Tally() if whole else tally
    splits = divide(folder, data, chosen, contents, counted, unread=files, lists=lists, select_fn=select)

    names = list(dict.fromkeys(format_of[path] for path in paths))
    others = [other for other in found if other not in names and data["format"] == "auto"]
    notes = [f"{root} also holds {' and '.join(others)}; config.data.format chooses."] if others else []
    return Corpus(" and ".join(names), categories, samples, splits, notes)


def complete_splits(corpus: Corpus, data: Any, tally: Tally) -> Splits:
    """The splits as they are trained on and scored, with a validation split carved if there is none."""
    splits = dict(corpus.splits)
    used = {sample.name for samples in splits.values() for sample in samples}
    for sample in corpus.samples:
        tally.add("Annotated images that no split holds", sample.name, int(sample.name not in used))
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


def _select(samples: Sequence[Sample], tally: Tally, path: Path) -> list[Sample]:
    """The samples of the images that a list names."""
    by_image: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_image[folded(str(sample.source if sample.own_file else portable(sample.name)))].append(sample)
    names = Names((name, name) for name in by_image)
    images = listed_items(path, names.find, names.by_stem, tally, "annotated image")
    return [sample for image in images for sample in by_image[image]]
