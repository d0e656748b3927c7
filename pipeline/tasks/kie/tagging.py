"""Gold spans: from keys and box types by one of PICK's three tagging types, or from listed entities."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from pipeline.data.records import Tally
from pipeline.tasks.kie.alignment import Finder
from pipeline.tasks.kie.documents import Document, Span
from pipeline.tasks.kie.entities import spans_in
from pipeline.tasks.kie.tags import spans_of, tags_of

BOX, DOCUMENT, WITHIN_BOX = "box_level", "document_level", "box_and_within_box_level"
TAGGINGS = (BOX, DOCUMENT, WITHIN_BOX)
"""PICK's."""
ENTITY = "entity_level"


@dataclass
class Tagger:
    entities: Sequence[str]
    tagging: str
    alignment: str = "literal"
    whole_box_entities: Collection[str] = ()
    tally: Tally = field(default_factory=Tally)
    found: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """(entity, the way that its key was found in the text or None) -> keys, over all documents so far."""
    linked: bool = False
    """Whether links join an entity's boxes. Otherwise only a span that runs on into the next box can."""

    def tag(self, document: Document) -> Document:
        """The document with its gold spans. Where two overlap, the later one wins."""
        finder = Finder([box.text for box in document.boxes], self.alignment)
        spans: list[Span] = []
        for entity, value in document.key_texts:
            if entity not in self.entities:
                self.tally.add("Keys of other entities than the model's, not used", entity)
                continue
            matches, way = finder.find(value)
            self.found[entity, way] += 1
            if not matches:
                self.tally.add("Keys that are not in their document's text", f"{entity} of {document.id}")
            spans += [Span(entity, *match) for match in matches]
        if self.tagging == ENTITY:
            spans = self._of_entities(document)
        elif self.tagging != DOCUMENT:
            spans = self._in_boxes(document)
        settled = spans_of(tags_of(spans, document.length, self.entities).tolist(), self.entities)
        self.tally.add("Spans that a later one overlaps", document.id, len(set(spans) - set(settled)))
        return replace(document, spans=settled)

    def _of_entities(self, document: Document) -> list[Span]:
        spans = []
        for entity in document.entities or ():
            if entity.label not in self.entities:
                self.tally.add("Entities with a label that the model lacks, scored as missed", entity.label)
                continue
            own: list[Span] = []
            for span in sorted(spans_in(entity, document)):
                if own and own[-1].last + 1 == span.first and not self.linked:
                    span = span._replace(first=own.pop().first)
                own.append(span)
            spans += own
        return spans

    def _in_boxes(self, document: Document) -> list[Span]:
        spans = []
        for box, start in zip(document.boxes, document.starts.tolist(), strict=False):
            if box.type is None or box.type not in self.entities:
                self.tally.add("Boxes whose type is not an entity, tagged O", box.type)
                continue
            values = [text for entity, text in document.key_texts if entity == box.type]
            narrows = self.tagging == WITHIN_BOX and box.type not in self.whole_box_entities
            finder = Finder([box.text], self.alignment)
            matches = [match for value in values if narrows for match in finder.find(value)[0][:1]]
            # Where one value is part of another, the longer is the box's own.
            first, last = max(matches, key=lambda ends: ends[1] - ends[0], default=(0, len(box.text) - 1))
            spans.append(Span(box.type, start + first, start + last))
        return spans
