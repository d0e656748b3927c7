"""What the readers share."""

import reprlib
from collections.abc import Iterable
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.data import records
from pipeline.tasks.grounding.samples import Category, ClassList, Phrase, check_span

NO_PHRASE = "Boxes dropped for having no phrase in their caption"
_NO_SPAN = (-1, -1)


class ClassIds:
    """A file's own class ids, which may start anywhere and have gaps, as positions in the ids' order."""

    def __init__(self, named_ids: Iterable[tuple[Any, Any]], tally: records.Tally) -> None:
        names = records.names_by_id("class", named_ids)
        merged, self._positions = ClassList(), {}
        for class_id in sorted(names, key=lambda key: (isinstance(key, str), key)):
            name = names[class_id]
            tally.add("Classes merged with another of the same name", name, int(name in merged))
            self._positions[class_id] = merged.add(name, class_id)
        self.categories: list[Category] = merged.categories

    def __call__(self, written: Any, key: str) -> int:
        class_id = records.identifier(written, key)
        if class_id not in self._positions:
            raise InputError(f"{key} {class_id!r} is not one of {listed(self._positions) or 'none'}.")
        return self._positions[class_id]


def read_caption(value: Any) -> str:
    """The text exactly as written, since spans count its characters."""
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"caption should be some text, not {reprlib.repr(value)}.")
    return value


def read_phrase(value: Any, caption: str, key: str = "tokens_positive") -> Phrase:
    """A list of [start, end) spans. [-1, -1] stands for no span."""
    spans = set()
    for span in records.sequence(value, key):
        start, end = (records.integer(x, key) for x in records.sequence(span, f"each span of {key}", 2))
        if (start, end) != _NO_SPAN:
            spans.add(check_span(start, end, caption))
    return tuple(sorted(spans))


def read_flag(value: Any, key: str) -> bool:
    written = str(value).strip().lower()
    if written not in ("0", "1", "0.0", "1.0", "false", "true", "none", "", "unspecified"):
        raise InputError(f"{key} should be 0 or 1, not {reprlib.repr(value)}.")
    return written in ("1", "1.0", "true")
