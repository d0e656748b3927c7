"""A document as the arrays that the model reads, shaken a little in training."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from pipeline.data.images import read_image
from pipeline.tasks.kie import geometry
from pipeline.tasks.kie.documents import Document
from pipeline.tasks.kie.entities import gold_links
from pipeline.tasks.kie.tags import tags_of
from pipeline.tasks.kie.tokens import Tokens, tokenize
from pipeline.tasks.kie.vocabulary import UNKNOWN, Vocabulary

_REMEMBERED_DOCUMENTS = 10_000


@dataclass(frozen=True, eq=False)
class Example:
    document: Document
    training: bool
    arrays: dict[str, np.ndarray]
    """The document's rows of a batch, unpadded: see `batches`."""
    tokens: Tokens | None = None
    """With a text encoder."""


class DocumentDataset(Dataset[Example]):
    def __init__(
        self,
        documents: Sequence[Document],
        vocabulary: Vocabulary,
        entities: Sequence[str],
        config: Any,
        training: bool,
        *,
        linked: bool = False,
        tokenizer: Any = None,
    ) -> None:
        """`linked` says whether the model links boxes, and `tokenizer` is its text encoder's."""
        self.documents = documents
        self._ids = functools.lru_cache(_REMEMBERED_DOCUMENTS)(
            lambda index: vocabulary.encode(documents[index])
        )
        self._tokens = functools.lru_cache(_REMEMBERED_DOCUMENTS)(
            lambda index: None if tokenizer is None else tokenize(documents[index], tokenizer)
        )
        self._entities, self._training, self._linked = entities, training, linked
        self._data, self._model = config.data, config.model

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> Example:
        document, model = self.documents[index], self._model
        texts, lengths = [box.text for box in document.boxes], np.diff(document.starts)
        ids, on_page, extents = self._ids(index).astype(np.int64), document.extents, document.level_extents
        frame, level_frame = geometry.frame_of(on_page), geometry.frame_of(extents)
        if self._training:
            _hide(ids, self._data.char_dropout, self._data.word_dropout)
            noise = np.random.normal(0, self._data.box_jitter, extents.shape)
            on_page, extents = _shaken(on_page, noise), _shaken(extents, noise)
        relations = [geometry.pick_relations(extents, lengths, level_frame[2:] - level_frame[:2])]
        owners = np.repeat(np.arange(len(lengths)), lengths)
        arrays = {
            "ids": ids,
            "owners": owners,
            "positions": np.arange(document.length) - document.starts[owners],
            "tags": tags_of(document.spans, document.length, self._entities),
            "boxes": geometry.in_frame(on_page, frame).astype(np.float32),
        }
        if model.layout_features:
            arrays["layout"] = geometry.layout_features(extents, texts).astype(np.float32)
            relations.append(geometry.layout_relations(extents, texts))
        arrays["relations"] = np.dstack(relations).astype(np.float32)
        if model.neighbour_layers or self._linked:
            gaps, nearest = geometry.gap_features(extents).astype(np.float32), geometry.neighbours(extents)
            if model.neighbour_layers:
                arrays["neighbours"] = nearest
                arrays["neighbour_gaps"] = np.take_along_axis(gaps, (nearest - 1).clip(0)[..., None], axis=1)
            if self._linked:
                arrays["link_relations"] = geometry.link_relations(gaps, nearest).astype(np.float32)
                arrays["links"] = gold_links(document, self._entities)
        if model.backbone != "none":
            assert document.image is not None
            arrays["image"] = _pixels(document.image, frame, (model.image_width, model.image_height))
        return Example(document, self._training, arrays, self._tokens(index))


def _hide(ids: np.ndarray, char_share: float, word_share: float) -> None:
    """Makes some characters and some whole words unknown, as another shop's will be."""
    words = np.cumsum(ids[:, 3] // 3 > 0)
    ids[np.random.random(words[-1] + 1)[words] < word_share, 2] = UNKNOWN
    ids[np.random.random(len(ids)) < char_share, 0] = UNKNOWN


def _shaken(extents: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Moves each edge by `noise` [boxes, 4] times its box's height."""
    heights = (extents[:, 3] - extents[:, 1])[:, None]
    moved = extents + noise * heights
    return np.sort(moved.reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def _pixels(path: Path, frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """uint8 [3, height, width]: the frame, stretched to `size`. What lies off the page is white."""
    page = read_image(path)
    on_page = frame.clip(0, np.tile(page.size, 2))
    left, top, right, bottom = (
        (geometry.in_frame(on_page, frame) * np.tile(size, 2)).round().astype(int).tolist()
    )
    canvas = Image.new("RGB", size, "white")
    if right > left and bottom > top:
        part = page.resize((right - left, bottom - top), Image.Resampling.BILINEAR, tuple(on_page.tolist()))
        canvas.paste(part, (left, top))
    return np.array(canvas).transpose(2, 0, 1)
