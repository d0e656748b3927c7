"""From emissions to tags, to spans with their probabilities, and to entities and each field's answer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.nn.crf import CRF
from pipeline.tasks.kie.batches import Batch
from pipeline.tasks.kie.documents import Document, Span
from pipeline.tasks.kie.joining import join
from pipeline.tasks.kie.links import link_probabilities
from pipeline.tasks.kie.model import PickModel
from pipeline.tasks.kie.tags import iob_constraints, spans_of

Outputs = dict[str, Tensor]
_CERTAIN = 100.0


def eval_fn(model: PickModel, batch: Batch, *, constrained: bool) -> Outputs:
    emissions, _, *links = model(batch)
    outputs = decode(model.crf, emissions, batch["mask"], constrained)
    return outputs | {"links": link_probabilities(links[0])} if links else outputs


def gold_baseline(model: PickModel, batch: Batch) -> Outputs:
    """What a model that always gives the gold tags would score: the ceiling that the tagging sets."""
    emissions = _CERTAIN * F.one_hot(batch["tags"], len(model.crf.start))
    outputs = decode(model.crf, emissions, batch["mask"], False)
    if model.links:
        onward = batch["links"][..., 0]
        outputs["links"] = F.one_hot(onward, 1 + onward.shape[1])[..., 1:].float()
    return outputs


def decode(crf: CRF, emissions: Tensor, mask: Tensor, constrained: bool) -> Outputs:
    """The best `tags` [docs, chars], and four arrays [docs, chars, entities].

    `chances` is each entity's probability at each character, and the other three price any span.
    The log probability of B-x at s, I-x up to e and no I-x after it, summed over all the other tags, is
    `single[s]` if s = e, and else `opening[s] + closing[e]`.
    """
    count = emissions.shape[-1] // 2
    tags, _ = crf.decode(emissions, mask, *(iob_constraints(count, mask.device) if constrained else ()))
    lattice, moves = crf.lattice(emissions, mask), crf.transitions.detach()
    entity = torch.arange(count, device=mask.device)
    begin, inside = entity, entity + count

    def leaving(tag: Tensor) -> Tensor:
        onward = moves[tag].masked_fill(F.one_hot(inside, len(moves)).bool(), -math.inf)
        rest = (lattice.backward.roll(-1, dims=1)[:, :, None] + onward).logsumexp(-1)
        return torch.where(F.pad(mask[:, 1:], (0, 1))[..., None], rest, crf.end.detach()[tag])

    arriving = lattice.forward[..., begin] - lattice.log_total[:, None, None]
    staying = (lattice.emissions[..., inside] + moves[inside, inside]).cumsum(1)
    marginals = lattice.marginals()
    return {
        "tags": tags,
        "chances": marginals[..., begin] + marginals[..., inside],
        "single": arriving + leaving(begin),
        "opening": arriving + moves[begin, inside] - moves[inside, inside] - staying,
        "closing": staying + leaving(inside),
    }


class Found(NamedTuple):
    span: Span
    confidence: float


class FoundEntity(NamedTuple):
    spans: list[Span]
    """Of one label, in the order in which they are read."""
    confidence: float


class Reading(NamedTuple):
    spans: list[Found]
    """Those of the best tag sequence, in order."""
    fields: dict[str, Found]
    """At most one answer for each entity. Empty for a model that lists entities."""
    entities: list[FoundEntity]
    """The spans, joined where the model links their boxes."""


@dataclass(frozen=True)
class Reader:
    entities: Sequence[str]
    joins_boxes: bool
    """Whether the tagging gives each box of a value its own span."""
    min_confidence: float
    whole_boxes: bool = False
    """Whether the tagging never divides a box."""
    lists_entities: bool = False
    """Whether the model was trained on lists of entities, and so predicts them."""

    def read(self, documents: Sequence[Document], outputs: Mapping[str, Tensor]) -> list[Reading]:
        arrays = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
        # A document has no more boxes than characters, so the cut spares its links.
        return [
            self._read(document, {name: array[row, : document.length] for name, array in arrays.items()})
            for row, document in enumerate(documents)
        ]

    def answers(self, document: Document, reading: Reading) -> dict[str, dict[str, Any]]:
        """Each answered field, described. A model that lists entities answers with its surest one."""
        answers = {entity: describe(document, *found) for entity, found in reading.fields.items()}
        for found in sorted(reading.entities if self.lists_entities else (), key=lambda one: one.confidence):
            if found.confidence >= self.min_confidence:
                answer = describe_entity(document, *found)
                answers[answer.pop("entity")] = answer
        return answers

    def _read(self, document: Document, own: Mapping[str, np.ndarray]) -> Reading:
        def priced(span: Span) -> Found:
            entity = self.entities.index(span.entity)
            longer = own["opening"][span.first, entity] + own["closing"][span.last, entity]
            log_probability = own["single"][span.first, entity] if span.first == span.last else longer
            return Found(span, math.exp(min(log_probability, 0.0)))

        spans = [priced(span) for span in spans_of(own["tags"].tolist(), self.entities)]
        spans = _in_whole_boxes(spans, document) if self.whole_boxes else spans
        entities = [FoundEntity([span], confidence) for span, confidence in spans]
        if "links" in own:
            links = own["links"][: len(document.boxes), : len(document.boxes)]
            chains = join([found.span for found in spans], links, own["chances"], document, self.entities)
            entities = [
                FoundEntity(parts, min(weakest, *(priced(span).confidence for span in parts)))
                for parts, weakest in chains
            ]
        fields = {}
        for index, entity in enumerate(() if self.lists_entities else self.entities):
            candidates = _likeliest(*(own[name][:, index] for name in ("single", "opening", "closing")))
            best = max(
                (priced(Span(entity, *ends)) for ends in candidates), key=lambda found: found.confidence
            )
            best = _widened(best, document) if self.whole_boxes else best
            if best.confidence >= self.min_confidence and document.text_of(best.span):
                fields[entity] = _with_neighbours(best, spans, document) if self.joins_boxes else best
        return Reading(spans, fields, [one for one in entities if any(map(document.text_of, one.spans))])


def _likeliest(single: np.ndarray, opening: np.ndarray, closing: np.ndarray) -> list[tuple[int, int]]:
    """The most probable span of one character, and the most probable longer one."""
    candidates = [(int(single.argmax()),) * 2]
    if len(single) > 1:
        last = 1 + int((np.maximum.accumulate(opening[:-1]) + closing[1:]).argmax())
        candidates.append((int(opening[:last].argmax()), last))
    return candidates


def _in_whole_boxes(spans: Sequence[Found], document: Document) -> list[Found]:
    """A span for each box that one entity has half of, with the confidence of its longest piece there."""
    pieces: dict[int, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for span, confidence in spans:
        for box, start, stop in document.pieces(span):
            pieces[box][span.entity].append((stop - start, confidence))
    whole, starts = [], document.starts.tolist()
    for box, by_entity in sorted(pieces.items()):
        covered, entity = max((sum(length for length, _ in own), name) for name, own in by_entity.items())
        if 2 * covered >= len(document.boxes[box].text):
            whole.append(Found(Span(entity, starts[box], starts[box + 1] - 1), max(by_entity[entity])[1]))
    return whole


def _widened(best: Found, document: Document) -> Found:
    """The answer over the boxes that it has half of, or else over the one that it has most of."""
    shares = {
        box: (stop - start) / len(document.boxes[box].text) for box, start, stop in document.pieces(best.span)
    }
    kept = [box for box in shares if shares[box] >= min(0.5, max(shares.values()))]
    first, stop = document.starts[[kept[0], kept[-1] + 1]].tolist()
    return Found(Span(best.span.entity, first, stop - 1), best.confidence)


def _with_neighbours(best: Found, spans: Sequence[Found], document: Document) -> Found:
    """Extends an answer over the spans that touch it, such as an address's lines, but not over a repeat.

    Words that run on along a line are one phrase. Only a whole phrase, such as an amount, is a repeat.
    """
    entity, first, last = best.span
    others = (
        one for one in spans if one.span.entity == entity and (one.span.last < first or one.span.first > last)
    )
    phrases: list[Found] = []
    for found in sorted([best, *others]):
        if phrases and phrases[-1].span.last + 1 == found.span.first and document.runs_on(found.span.first):
            phrases[-1] = _joined(phrases[-1], found)
        else:
            phrases.append(found)
    answer = next(phrase for phrase in phrases if phrase.span.first <= first <= phrase.span.last)
    texts = {document.text_of(answer.span)}
    for phrase in [*phrases, *reversed(phrases)]:
        touches = phrase.span.first == answer.span.last + 1 or phrase.span.last == answer.span.first - 1
        if touches and document.text_of(phrase.span) not in texts:
            texts.add(document.text_of(phrase.span))
            answer = _joined(answer, phrase)
    return answer


def _joined(one: Found, other: Found) -> Found:
    first, last = min(one.span.first, other.span.first), max(one.span.last, other.span.last)
    return Found(Span(one.span.entity, first, last), min(one.confidence, other.confidence))


def predict_fn(examples: Sequence[Any], outputs: Outputs, *, reader: Reader) -> list[dict[str, Any]]:
    documents = [example.document for example in examples]
    return [
        _record(document, reading, reader)
        for document, reading in zip(documents, reader.read(documents, outputs), strict=True)
    ]


def _record(document: Document, reading: Reading, reader: Reader) -> dict[str, Any]:
    fields = dict.fromkeys(reader.entities) | reader.answers(document, reading)
    spans = [{"entity": found.span.entity, **describe(document, *found)} for found in reading.spans]
    record = {"id": document.path.name, "fields": fields, "spans": spans}
    if reader.lists_entities:
        record["entities"] = [describe_entity(document, *found) for found in reading.entities]
    return record


def describe(document: Document, span: Span, confidence: float = 1.0) -> dict[str, Any]:
    boxes = [
        {
            "index": document.boxes[box].place,
            "corners": list(document.boxes[box].corners),
            "characters": [*ends],
        }
        for box, *ends in document.pieces(span)
    ]
    return {"text": document.text_of(span), "confidence": round(confidence, 4), "boxes": boxes}


def describe_entity(document: Document, spans: Sequence[Span], confidence: float = 1.0) -> dict[str, Any]:
    parts = [describe(document, span) for span in spans]
    return {
        "entity": spans[0].entity,
        "text": " ".join(filter(None, (part["text"] for part in parts))),
        "confidence": round(confidence, 4),
        "boxes": [box for part in parts for box in part["boxes"]],
    }
