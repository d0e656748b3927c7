"""From the config and the request to the tagged documents that the task works on."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, did_you_mean, listed
from pipeline.core.task import Request
from pipeline.data.files import find_path, folded
from pipeline.data.images import frame_of_boxes, image_size
from pipeline.data.overlaps import Listing, report_overlaps
from pipeline.data.readings import Reading, read_or_recall
from pipeline.data.records import Tally
from pipeline.data.roots import data_root
from pipeline.data.selection import requested_splits
from pipeline.data.splits import keys_for, lacks_validation, with_validation
from pipeline.tasks.kie import demo, formats, forms, report, segments
from pipeline.tasks.kie.box_files import read_box_file
from pipeline.tasks.kie.documents import (
    Box,
    Document,
    Entity,
    Grouping,
    Piece,
    Span,
    Word,
    cut_texts,
    in_reading_order,
    turned_upright,
    with_tilt,
)
from pipeline.tasks.kie.metrics import OVERALL
from pipeline.tasks.kie.splits import IMAGE_FOLDERS, Entry, Splits, find_entries, find_unlabelled, read_splits
from pipeline.tasks.kie.tagging import BOX, DOCUMENT, ENTITY, WITHIN_BOX, Tagger
from pipeline.tasks.kie.vocabulary import UNKNOWN, Vocabulary

MAX_ENTITIES = 200


@dataclass(frozen=True)
class Data:
    entities: list[str]
    vocabulary: Vocabulary
    tagging: str
    """The model's: the one that it was, or will be, trained on."""
    splits: Mapping[str, Sequence[Document]]
    notes: list[str]
    reading: Reading = field(default_factory=Reading)

    def documents(self) -> Iterator[Document]:
        return itertools.chain.from_iterable(self.splits.values())


def load_data(config: Any, request: Request) -> Data:
    """Every document is in reading order, within the limits and, unless it is for prediction, tagged."""
    if (assets := request.assets) and request.mode == "export":
        return Data(assets["entities"], _stored_vocabulary(assets, config), assets["tagging"], {}, [])
    count = config.data.demo_size
    write_demo = partial(demo.write_receipts, documents=count) if count else None
    root = data_root(config, request, f"kie-v{demo.VERSION}-{count}", write_demo)
    return read_or_recall(
        _read_data,
        root,
        config,
        request,
        types=(Box, Data, Document, Entity, Grouping, Piece, Span, Vocabulary, Word),
        keys=("model.backbone", "model.fold_case", "model.link_dim", "model.max_words"),
        libraries=("rapidfuzz",),
    )


def _stored_vocabulary(assets: Mapping[str, Any], config: Any) -> Vocabulary:
    return Vocabulary(assets["characters"], assets["words"], config.model.fold_case)


def _read_data(root: Path, config: Any, request: Request) -> Data:
    assets, tally, labelled = request.assets, Tally(), request.mode != "predict"
    vocabulary = _stored_vocabulary(assets, config) if assets else None
    keys = _data_keys(root, config, request)
    find_whole = partial(find_entries if labelled else find_unlabelled, root, keys)
    chosen = requested_splits(request, root, find_whole, partial(_complete_splits, root, keys, tally), tally)
    entries = list(dict.fromkeys(entry for members in chosen.values() for entry in members))
    tagging = _tagging(config, entries, assets["tagging"] if assets else None) if labelled else None
    read = {
        entry: _read(entry, config, tagging, assets["entities"] if assets else (), tally) for entry in entries
    }
    entities = assets["entities"] if assets else _entities([read[e] for e in chosen["train"]], config, root)

    whole, linked = config.data.whole_box_entities, config.model.link_dim > 0
    tagger = Tagger(entities, tagging or "", config.data.alignment, whole, tally, linked=linked)
    _check_names(whole, entities, "whole_box_entities")
    ready = {
        entry: _within_limits(read[entry], tagger if labelled else None, config.data) for entry in entries
    }
    splits = {name: [ready[entry] for entry in members] for name, members in chosen.items()}
    if labelled:
        _check_spans(splits, tagger, root)
        report_overlaps(splits, _listing, tally, "Documents", "page")
    vocabulary = vocabulary or Vocabulary.of(splits["train"], config.model.max_words, config.model.fold_case)
    for document in ready.values():
        unknown = [c for box in document.boxes for c in box.text if vocabulary.character_id(c) == UNKNOWN]
        tally.add("Characters that training lacks, read as unknown", ascii(unknown[:1])[1:-1], len(unknown))

    notes = report.contents(root, entries, entities, vocabulary, splits, tagging) + report.alignment(tagger)
    notes += report.cuts(list(read.values()), config.data, always=request.mode == "check") + tally.lines()
    return Data(entities, vocabulary, assets["tagging"] if assets else tagger.tagging, splits, notes)


def digest(data: Data) -> str:
    """Identifies the annotations by content, wherever they lie and however they are saved."""
    hashed = hashlib.sha256(json.dumps(data.entities).encode())
    for name, documents in data.splits.items():
        for document in documents:
            boxes = [(box.corners, box.text) for box in document.boxes]
            content: list[Any] = [name, document.id, boxes, document.spans, document.keys]
            content += [] if document.entities is None else [document.entities]
            hashed.update(json.dumps(content, sort_keys=True).encode())
    return hashed.hexdigest()[:32]


def _data_keys(root: Path, config: Any, request: Request) -> Any:
    """`config.data`, less what describes only the training folder when `--data` names another."""
    data = keys_for(root, config.data, request)
    if request.data and find_path(root, *IMAGE_FOLDERS):
        data.images = "auto"
    return data


def _complete_splits(root: Path, data: Any, tally: Tally) -> Splits:
    splits = read_splits(root, data, tally)
    if lacks_validation(splits, data):
        return with_validation(splits, data, lambda entry: entry.boxes.stem, tally, "Documents")
    return splits


def _listing(document: Document) -> Listing:
    page = hash(tuple((box.corners, box.text) for box in document.boxes))
    labels = hash((tuple(document.spans), frozenset(document.key_texts)))
    return Listing(document.id, [document.image] if document.image else [], page, labels=labels)


def _tagging(config: Any, entries: Sequence[Entry], trained_with: str | None) -> str:
    typed = config.data.box_types != "no" and all(entry.format != "sroie" for entry in entries)
    unlisted = [entry for entry in entries if entry.format != "segments"]
    if config.data.tagging == ENTITY and unlisted:
        raise InputError(
            f"config.data.tagging={ENTITY} needs pages that list their entities in label_entities, and "
            f"{unlisted[0].boxes} does not. Use auto."
        )
    if config.data.tagging in ("auto", ENTITY) and not unlisted:
        return ENTITY
    if config.data.tagging != "auto":
        if config.data.tagging != DOCUMENT and not typed:
            raise InputError(
                f"config.data.tagging={config.data.tagging} needs a type for each box, as PICK's .tsv files "
                f"have. For {entries[0].boxes}, use {DOCUMENT}."
            )
        return config.data.tagging
    if not typed:
        return DOCUMENT
    return (trained_with or WITHIN_BOX) if any(entry.keys for entry in entries) else BOX


def _read(entry: Entry, config: Any, tagging: str | None, entities: Sequence[str], tally: Tally) -> Document:
    """`tagging` is None for prediction, which reads no labels."""
    path, typed = entry.boxes, config.data.box_types
    groupings: Sequence[Grouping] = ()
    gold = None
    if entry.format == "segments":
        boxes, gold = segments.read_page(path, tagging is not None, tally)
        if gold and config.data.entities:
            others = [entity for entity in gold if entity.label not in config.data.entities]
            tally.add("Entities that config.data.entities leaves out", path.name, len(others))
            gold = [entity for entity in gold if entity not in others]
    elif entry.format in forms.ENTITY_LISTS:
        boxes, groupings = forms.read_page(path, entry.format, tagging is not None, tally)
    else:
        file = read_box_file(path, entry.format, tally)
        has_types = (
            entry.format == "pick"
            and typed != "no"
            and bool(tagging or typed == "yes" or file.has_types(entities))
        )
        tally.add(
            "Files with a type column, which prediction ignores", path.name, has_types and tagging is None
        )
        boxes = file.boxes(has_types, tally)
    if not boxes:
        raise InputError(f"{path} has no boxes. Add the page's OCR, or remove the file.")
    if tagging not in (None, BOX, ENTITY) and entry.keys is None:
        raise InputError(
            f"{path} has no key file: {path.stem}.json or .txt in entities/ or key/ beside its folder. "
            "Add it, or leave the document out of the split. --mode=predict needs none."
        )
    keys = formats.read_keys(entry.keys, tally) if entry.keys and tagging else None
    document = Document(path.stem, path, boxes, entry.image, keys, groupings=groupings, entities=gold)
    if entry.image:
        document = turned_upright(document, frame_of_boxes(entry.image, config.data.box_frame, tally))
    document = in_reading_order(with_tilt(document) if config.data.deskew else document, config.data.order)
    _check_image(document, config.model.backbone != "none", tally)
    return document


def _check_image(document: Document, needed: bool, tally: Tally) -> None:
    if document.image is None:
        if needed:
            raise InputError(
                f"{document.path} has no image: none called {document.id} is in images/ or img/. Add it, "
                "name its folder in config.data.images, or train with config.model.backbone=none."
            )
        tally.add("Documents with no image, drawn on a blank page", document.id)
        return
    width, height = image_size(document.image)
    centres = (document.extents[:, :2] + document.extents[:, 2:]) / 2
    outside = int(((centres < 0) | (centres > (width, height))).any(1).sum())
    if needed and outside > len(centres) / 2:
        raise InputError(
            f"{document.path}: {outside} of {len(centres)} boxes lie outside {document.image}, which is "
            f"{width} x {height}. Give the corners in pixels of that image. If they were drawn before its "
            "EXIF orientation was applied, set config.data.box_frame=stored."
        )
    tally.add("Boxes that lie outside their image", document.id, outside)


def _entities(training: Sequence[Document], config: Any, root: Path) -> list[str]:
    """The keys' names; without keys, the boxes' types and the listed entities' labels."""
    types = {box.type for document in training for box in document.boxes if box.type}
    types = {name for name in types if folded(name) not in formats.NO_ENTITY}
    types |= {entity.label for document in training for entity in document.entities or ()}
    keys = {name for document in training for name in document.keys or ()}
    _check_names(config.data.entities, keys | types, "entities")
    entities = sorted(set(config.data.entities) or keys or types)
    if not entities:
        raise InputError(f"{root} has no gold span: the training documents have no keys and no typed boxes.")
    if OVERALL in entities or len(entities) > MAX_ENTITIES:
        raise InputError(
            f"{root} has the entities {listed(entities)}. There may be at most {MAX_ENTITIES}, and "
            f"{OVERALL!r} is the name of their total. Choose among them with config.data.entities."
        )
    return entities


def _check_names(names: Iterable[str], known: Iterable[str], key: str) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise InputError(
            f"config.data.{key}: the data has no entity {unknown[0]!r}.{did_you_mean(unknown[0], known)} "
            f"It has: {listed(sorted(known))}."
        )


def _within_limits(document: Document, tagger: Tagger | None, data: Any) -> Document:
    document = replace(document, boxes=document.boxes[: data.max_boxes])
    return cut_texts(tagger.tag(document) if tagger else document, data.max_box_chars)


def _check_spans(splits: dict[str, list[Document]], tagger: Tagger, root: Path) -> None:
    for name, documents in splits.items():
        bare = [document for document in documents if not document.spans]
        if len(bare) == len(documents):
            causes = {DOCUMENT: "no key is in its document's text", ENTITY: "no entity has such a label"}
            cause = causes.get(tagger.tagging, "no box has such a type")
            raise InputError(
                f"{root}: the split {name} has no gold span of {listed(tagger.entities)}, because {cause} "
                f"({tagger.tagging}). Compare {bare[0].path} with its labels. --mode=predict needs none."
            )
        for document in bare:
            tagger.tally.add("Documents with no gold span", document.id)
