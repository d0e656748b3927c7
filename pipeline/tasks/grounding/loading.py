"""From the config and the request to the samples that the task works on."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.core.task import Request
from pipeline.data import records
from pipeline.data.files import existing_path, exists, find_path, list_files, portable
from pipeline.data.images import IMAGE_SUFFIXES, ImageFinder, folders_by_split, image_size, images_to_predict
from pipeline.data.overlaps import Listing, report_overlaps
from pipeline.data.readings import Reading, read_or_recall
from pipeline.data.records import Tally
from pipeline.data.roots import data_root
from pipeline.data.selection import requested_splits, whole_split
from pipeline.data.splits import keys_for
from pipeline.tasks.grounding import demo, formats, wording
from pipeline.tasks.grounding.placing import place
from pipeline.tasks.grounding.samples import Category, ClassList, Sample, make_sample
from pipeline.tasks.grounding.splits import Corpus, Splits, complete_splits, read_corpus


@dataclass(frozen=True)
class Data:
    categories: list[Category]
    overrides: Mapping[str, Sequence[str]]
    """What `data.class_prompts` says."""
    splits: Mapping[str, Sequence[Sample]]
    image_folder: Path
    notes: list[str]
    reading: Reading = field(default_factory=Reading)


def load_data(config: Any, request: Request) -> Data:
    """Every sample has its image and that image's size, and its labels in one class list."""
    if request.assets and request.mode == "export":
        return Data(_trained_classes(request), request.assets["overrides"], {}, Path(), [])
    count = config.data.demo_size
    write_demo = partial(demo.write_scenes, images=count) if count else None
    root = data_root(config, request, f"grounding-v{demo.VERSION}-{count}", write_demo)
    types, keys = (Category, Data, Sample, wording.Wording), ("predict.caption", "predict.classes")
    return read_or_recall(_read, root, config, request, types=types, keys=keys)


def _trained_classes(request: Request) -> list[Category]:
    return [Category(*entry) for entry in request.assets["classes"]] if request.assets else []


def _read(root: Path, config: Any, request: Request) -> Data:
    assets, trained, tally = request.assets, _trained_classes(request), Tally()
    folder = root if root.is_dir() else root.parent
    if request.mode == "predict" and not _has_prompts(root):
        corpus = Corpus("images", trained, _bare_images(root, len(trained)), {}, [])
        splits = {"predict": corpus.samples}
    else:
        corpus, splits = _read_annotated(root, config, request, trained, tally)
        by_split = {} if request.data else folders_by_split(folder, config.data.images)
        folder = _image_folder(
            root, "" if by_split else config.data.images, optional=request.data is not None
        )
        origin = {sample: name for name, members in corpus.splits.items() for sample in members}
        origin = {sample: origin.get(sample, "") for members in splits.values() for sample in members}
        fitted = place(origin, ImageFinder(folder, by_split), config.data.box_frame, tally)
        placed = dict(zip(origin, fitted, strict=True))
        splits = {name: [placed[sample] for sample in members] for name, members in splits.items()}
        if request.mode == "predict" and root.is_dir():
            annotated = {sample.image for sample in placed.values()}
            for path in list_files(folder, IMAGE_SUFFIXES, recursive=True):
                tally.add(
                    "Images left out, as the annotations lack them", path.name, int(path not in annotated)
                )
    categories, notes = corpus.categories, list(corpus.notes)
    if request.mode == "predict":
        categories, splits["predict"] = _ask(config.predict, splits["predict"], categories, notes)
    _check_splits(splits, root, tally)
    known = ClassList(trained)
    new = [name for _, name in categories if assets and name not in known]
    tally.add("Classes that the model was not trained on", listed(new), len(new))
    overrides = _overrides(config.data.class_prompts, root, categories, trained, assets)
    notes = [*_describe(root, corpus.format, categories, splits), *notes, *tally.lines()]
    return Data(categories, overrides, splits, folder, notes)


def digest(data: Data) -> str:
    """Identifies the annotations by content, wherever they lie and however they are saved."""
    hashed = hashlib.sha256(json.dumps(wording.wordings(data.categories, data.overrides)).encode())
    for name, samples in data.splits.items():
        for s in samples:
            about = [name, portable(s.name).stem, s.size, s.caption, s.phrases, s.queries, len(s.classes)]
            columns = (s.boxes, s.labels, s.crowd, s.difficult)
            hashed.update(json.dumps(about).encode() + b"".join(column.tobytes() for column in columns))
    return hashed.hexdigest()[:32]


def _has_prompts(root: Path) -> bool:
    """Whether prediction goes by annotations. A labelling tool's files hide no image of their folder."""
    return any(root.is_file() or name not in ("yolo", "labelme", "cvat") for name in formats.find(root))


def _read_annotated(
    root: Path, config: Any, request: Request, trained: Sequence[Category], tally: Tally
) -> tuple[Corpus, Splits]:
    keys = keys_for(root, config.data, request)
    if request.data is not None and keys.format != "auto" and keys.format not in formats.find(root):
        keys.format = "auto"  # It was written for the training folder.
    corpus = read_corpus(root, keys, trained, tally, whole=bool(whole_split(request) and request.assets))
    divided = partial(complete_splits, corpus, keys, tally)
    return corpus, requested_splits(
        request, root, lambda: corpus.samples, divided, tally, scores_untrained=True
    )


def _image_folder(root: Path, written: str, optional: bool) -> Path:
    folder = root if root.is_dir() else root.parent
    if written.lower() not in ("", "auto"):
        if found := find_path(folder, written):
            return found
        if not optional or exists(Path(written).expanduser()):
            return existing_path(written, "config.data.images")
    # COCO and VOC keep their images beside the folder of annotations.
    beside = folder.absolute().name.lower() == "annotations" and not list_files(folder, IMAGE_SUFFIXES)
    return folder.absolute().parent if beside else folder


def _bare_images(root: Path, classes: int) -> list[Sample]:
    paths = images_to_predict(root)
    ids = [records.identifier(path.stem.strip() or path.name, str(path)) for path in paths.values()]
    uses, asked = Counter(ids), tuple(range(classes))
    return [
        replace(
            make_sample(root, own if uses[own] == 1 else name, name, image_size(path)),
            image=path,
            classes=asked,
        )
        for own, (name, path) in zip(ids, paths.items(), strict=True)
    ]


def _ask(
    predict: Any, samples: list[Sample], categories: list[Category], notes: list[str]
) -> tuple[list[Category], list[Sample]]:
    """The classes and samples, with `predict.classes` or `predict.caption` in place of their own prompts."""
    if predict.classes and predict.caption:
        raise InputError("config.predict.classes and config.predict.caption are both set. Keep one.")
    if not (predict.classes or predict.caption):
        return categories, samples
    prompt: dict[str, Any] = {"caption": None, "phrases": (), "queries": (), "classes": ()}
    if predict.caption:
        written = predict.caption
        caption, queries = wording.split_caption(written)
        prompt |= {"caption": caption, "queries": tuple(queries)}
        categories = []
        phrases = " | ".join(caption[start:end] for [(start, end)] in queries)
        notes.append(f"Phrases to find: {phrases}" + ("" if "[" in written else " ([brackets] mark others)"))
    else:
        known = ClassList(categories)  # A class that is known keeps its id.
        named = [(known.add(name), name) for name in wording.read_class_names(predict.classes)]
        categories = ClassList([Category(known.categories[at].id, name) for at, name in named]).categories
        prompt["classes"] = tuple(range(len(categories)))
    once = {sample.image: sample for sample in reversed(samples)}
    return categories, [replace(s.keeping(slice(0)), **prompt) for s in samples if once[s.image] is s]


def _overrides(
    written: str, root: Path, categories: list[Category], trained: list[Category], assets: Any
) -> Mapping[str, Sequence[str]]:
    if assets and written == assets["class_prompts"]:
        return assets["overrides"]
    if not written:
        return {}
    listing = written.lstrip().startswith("[")
    classes = categories if listing else ClassList([*categories, *trained]).categories
    return wording.read_class_prompts(written, root if root.is_dir() else root.parent, classes)


def _check_splits(splits: Splits, root: Path, tally: Tally) -> None:
    for name, samples in splits.items():
        if not samples:
            raise InputError(f"{root}: the split {name} has no images.")
        if any(not (sample.caption or sample.classes) for sample in samples):
            remedy = (
                "Set config.predict.classes or config.predict.caption." if name == "predict" else "Add some."
            )
            raise InputError(f"{root}: there are no classes to look for in the split {name}. {remedy}")
        if name not in ("predict", "test") and not any(sample.trainable.any() for sample in samples):
            raise InputError(f"{root}: the split {name} has no usable box. --mode=predict needs no labels.")
    report_overlaps(splits, _listing, tally, "Examples", "image")


def _listing(sample: Sample) -> Listing:
    assert sample.image is not None
    labels = hash((sample.boxes.tobytes(), sample.labels.tobytes()))
    return Listing(sample.name, [sample.image], question=(sample.caption, sample.phrases), labels=labels)


def _describe(root: Path, name: str, categories: Sequence[Category], splits: Splits) -> list[str]:
    classes = f", with {len(categories):,} classes: {listed(category.name for category in categories)}"
    lines = [f"Read {root} as {name}{classes if categories else ''}."]
    for split, samples in splits.items():
        parts = [f"{len({sample.image for sample in samples}):,} images"]
        if captions := sum(bool(sample.caption) for sample in samples):
            parts.append(f"{captions:,} captions, {sum(len(sample.queries) for sample in samples):,} phrases")
        if split != "predict":
            parts.append(f"{sum(len(sample.boxes) for sample in samples):,} boxes")
            if empty := sum(not len(sample.boxes) for sample in samples):
                parts.append(f"{empty:,} examples with no box, which are kept")
        lines.append(f"{split}: {', '.join(parts)}")
    return lines
