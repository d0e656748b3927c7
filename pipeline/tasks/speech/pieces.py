"""A long recording as pieces that end in pauses, and the pieces' records joined into one again."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.audio import audio_info, read_audio
from pipeline.data.records import located
from pipeline.tasks.speech.annotations import GAP_SAMPLES, Part, Piece, Utterance
from pipeline.tasks.speech.framing import RATE

_PAUSE_SAMPLES = RATE // 5


def split(utterance: Utterance, most: int) -> list[Utterance]:
    """Pieces of at most `most` samples. Together they hold all the sound, and each lies in one file."""
    pieces, offset = [], 0
    with located(utterance.where):
        for position, file in enumerate(utterance.files):
            whole = (not position and utterance.part) or Part(0.0, audio_info(file).samples_at(RATE), 0)
            for part in _parts(file, whole, most):
                place = Piece(offset / RATE, is_last=False)
                pieces.append(replace(utterance, files=(file,), samples=part.samples, part=part, piece=place))
                offset += part.samples
            offset += GAP_SAMPLES
    return [*pieces[:-1], replace(pieces[-1], piece=place._replace(is_last=True))]


def _parts(file: Path, whole: Part, most: int) -> Iterator[Part]:
    """Only one piece's sound is in memory at a time."""
    done = 0
    while True:
        start, left = whole.start + done / RATE, whole.samples - done
        sound = read_audio(file, RATE, min(left, most + 1), start=start, channel=whole.channel)
        if len(sound) <= most:  # The header of an MP3 may promise more than there is.
            yield Part(start, len(sound), whole.channel)
            return
        # No cut leaves a scrap at the end, in which a model would hear words that are not there.
        first = most // 2
        length = first + _quietest(sound[first : max(min(most, left - most // 4), first + 1)])
        yield Part(start, length, whole.channel)
        done += length


def _quietest(sound: np.ndarray) -> int:
    """The middle of the stretch that has the least energy."""
    width = min(_PAUSE_SAMPLES, len(sound))
    energy = np.r_[0, np.cumsum(np.square(sound, dtype=np.float64))]
    return int((energy[width:] - energy[:-width]).argmin()) + width // 2


class Joiner:
    """For `Task.entries_fn`, which gets the records in order. A recording's last piece gives its entry."""

    def __init__(self) -> None:
        self._held: list[Mapping[str, Any]] = []

    def __call__(self, record: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        if "piece" not in record:
            return [record]
        self._held.append(record)
        if not record["piece"]["is_last"]:
            return []
        records, self._held = self._held, []
        # An empty draft marks a pause, for which the language model would make words up.
        output = " ".join(one["output"] for one in records if one["output"] and one.get("draft") != "")
        own = ("seconds", "output", "draft", "unfinished")
        pieces = [
            {"start": one["piece"]["start"]} | {key: one[key] for key in own if key in one} for one in records
        ]
        entry = {key: value for key, value in records[0].items() if key not in ("piece", "draft")}
        if not entry["offset"]:
            del entry["offset"]
        entry.update(output=output, empty=not output, unfinished=any(one["unfinished"] for one in records))
        return [entry | {"seconds": round(pieces[-1]["start"] + record["seconds"], 3), "pieces": pieces}]
