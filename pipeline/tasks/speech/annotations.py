"""Annotated utterances, and the sound that each stands for."""

import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.audio import AudioInfo, audio_info, read_audio
from pipeline.data.files import PathFinder, portable
from pipeline.data.records import Tally, located
from pipeline.tasks.speech import formats
from pipeline.tasks.speech.framing import RATE

DEFAULT_TASK = "asr"
UNANNOTATED = "--data"
GAP_SAMPLES = RATE // 10
MAX_TEXT_CHARACTERS = 100_000
_SHOWN_FAULTS = 5
_FIELDS = {"task", "Q", "expand_wav"}
_ROUNDING_SECONDS = 0.1  # Manifests round their durations, and decoders differ about an MP3's.
_OVERRUN_SECONDS = 0.5


class Part(NamedTuple):
    """The stretch of a recording that an utterance is."""

    start: float
    """In seconds."""
    samples: int
    """At 16 kHz."""
    channel: int


class Piece(NamedTuple):
    """Where an utterance stands in the long recording that was split for prediction."""

    start: float
    """In seconds."""
    is_last: bool


@dataclass(frozen=True, slots=True)
class Utterance:
    names: tuple[str, ...]
    """`path` and then `expand_wav`, as the annotation writes them."""
    files: tuple[Path, ...]
    samples: int
    """At 16 kHz, joined and uncut, by the files' headers."""
    where: str
    """The file and record, for messages."""
    task: str = DEFAULT_TASK
    question: str = ""
    text: str | None = None
    part: Part | None = None
    """Of the first file. None for the whole of its first channel."""
    subset: str = ""
    """What the record's own `split` field says."""
    piece: Piece | None = None

    @property
    def id(self) -> str:
        return self.names[0]

    name = id


def is_recognition(task: str) -> bool:
    """Whether the answers are transcripts. SALMONN calls such tasks asr, asr_zh and so on."""
    return DEFAULT_TASK in re.split(r"[\W_]+", task.lower())


def read_samples(utterance: Utterance, max_samples: int) -> np.ndarray:
    """float32 [samples] at 16 kHz: the files joined by short silences. Nothing past the limit is read."""
    sounds, gap = read_parts(utterance, max_samples), np.zeros(GAP_SAMPLES, np.float32)
    pieces = [piece for sound in sounds for piece in (sound, gap)]
    return np.concatenate(pieces[:-1] if len(sounds) == len(utterance.files) else pieces)[:max_samples]


def read_parts(utterance: Utterance, max_samples: int) -> list[np.ndarray]:
    """The sound that `read_samples` takes from each file."""
    sounds: list[np.ndarray] = []
    room = max_samples
    with located(utterance.where):
        for position, file in enumerate(utterance.files):
            if room > 0:
                start, samples, channel = (not position and utterance.part) or Part(0.0, room, 0)
                sounds.append(read_audio(file, RATE, min(samples, room), start=start, channel=channel))
                room -= len(sounds[-1]) + GAP_SAMPLES
    return sounds


class AnnotationReader:
    """Reads every sound file's header, once, so that a bad one stops the run before it trains."""

    def __init__(self, root: Path, data: Any, tally: Tally) -> None:
        """`data` is `config.data`."""
        self._root, self._data, self._tally = root, data, tally
        self._headers: dict[Path, AudioInfo] = {}
        self._finder = PathFinder()
        self.formats: dict[str, None] = {}
        """Those that were read so far."""

    def annotations(self, path: Path, labelled: bool) -> list[Utterance]:
        """`path` is an annotation file, or one of LibriSpeech's folders."""
        usual = "table" if formats.suffix_of(path) in (*formats.TABLE_SUFFIXES, ".txt") else formats.SALMONN
        name = formats.format_of(path, self._data.text_field) or usual
        self.formats[name] = None
        folder = path.absolute().parent if path.is_dir() else path.parent
        return _each(
            partial(self._record, record, name, folder, where, labelled)
            for where, record in formats.read(path, name, self._tally)
        )

    def sounds(self, paths: Iterable[Path]) -> list[Utterance]:
        """Sound files under the root that no annotation describes."""
        return _each(partial(self._sound, path) for path in paths)

    def _sound(self, path: Path) -> Utterance:
        name = path.relative_to(self._root).as_posix().encode(errors="backslashreplace").decode()
        return Utterance((name,), (path,), self._length((path,)), UNANNOTATED)

    def _record(self, record: Any, format: str, folder: Path, where: str, labelled: bool) -> Utterance:
        with located(where):
            path_field, text_field = self._fields(records.mapping(record, "the record"), format)
            asked = "q" if format == "table" else "Q"  # A table's headings are in lower case.
            first, more = records.field(record, path_field), record.get("expand_wav") or []
            more = [more] if isinstance(more, str) else records.sequence(more, "'expand_wav'")
            names = (_name(first, repr(path_field)), *(_name(name, "each of 'expand_wav'") for name in more))
            files = tuple(self._find(name, folder) for name in names)
            task, question = _optional_text(record, "task"), _optional_text(record, asked)
            subset = "" if format == formats.SALMONN else _optional_text(record, "split")
            text = clean_text(records.field(record, text_field), repr(text_field)) if labelled else None
            samples, read = self._length(files), {path_field, text_field, asked, *_FIELDS}
            part = None
            if path_field == "audio_filepath" or (format != formats.SALMONN and "offset" in record):
                whole = self._headers[files[0]].samples_at(RATE)
                part = self._part(record, format, self._headers[files[0]], names[0])
                samples += part.samples - whole if part else 0
                read |= {"offset", "duration", *(["channel"] if format == "lhotse" else [])}
            for key in sorted(record.keys() - read - ({"split"} if subset else set())):
                self._tally.add("Fields that are not read", ascii(key))
            if text == "":
                self._tally.add("Records with an empty text, whose answer is the end token alone", names[0])
            return Utterance(names, files, samples, where, task or DEFAULT_TASK, question, text, part, subset)

    def _fields(self, record: dict[str, Any], format: str) -> tuple[str, str]:
        """The names of the path and of the text."""
        named = self._data.text_field
        if format == formats.SALMONN:
            return "path", named or "text"
        path, text = (
            next((key for key in keys if key in record), keys[0])
            for keys in (formats.PATH_FIELDS, formats.TEXT_FIELDS)
        )
        if format in ("lhotse", "librispeech") or not named:
            return path, text
        return path, formats.column_key(named) if format == "table" else named

    def _part(self, record: dict[str, Any], format: str, header: AudioInfo, name: str) -> Part | None:
        """What `offset` and `duration` select. None if that is the whole file."""
        length = header.frames / header.rate
        start, duration = (records.number(record.get(key) or 0, key) for key in ("offset", "duration"))
        channel = records.index(record["channel"], "channel", header.channels) if format == "lhotse" else 0
        stop = start + duration if duration else length
        if not 0 <= start < min(stop, length) or (start and stop > length + _OVERRUN_SECONDS):
            raise InputError(f"it runs from {start:g} to {stop:g} s, but {name} has {length:.2f} s.")
        self._tally.add(
            "Records whose duration is longer than their file", name, stop > length + _OVERRUN_SECONDS
        )
        stop = length if stop > length - _ROUNDING_SECONDS else stop
        if (start, stop, channel) == (0, length, 0):
            return None
        self._tally.add("Records that are a part of their file", name)
        return Part(start, max(1, round((stop - start) * RATE)), channel)

    def _find(self, name: str, folder: Path) -> Path:
        places = list(dict.fromkeys([folder, self._root]))
        for place in [*places, folder / "clips"]:  # Common Voice names its files without their folder.
            if found := self._finder.find(place, name):
                return found
        for place in places:
            if found := self._finder.find_moved(place, name):
                self._tally.add("Sound files found without the leading folders of their path", name)
                return found
        raise InputError(
            f"{str(folder / name)[:300]} does not exist. A path is absolute, or starts from the annotation "
            "file's folder or from config.data.root."
        )

    def _length(self, files: tuple[Path, ...]) -> int:
        for file in files:
            if file not in self._headers:
                header = self._headers[file] = audio_info(file)
                self._tally.add("Files resampled to 16 kHz", file.name, header.rate != RATE)
                self._tally.add(
                    "Files of which only the first channel is used", file.name, header.channels > 1
                )
        return sum(self._headers[file].samples_at(RATE) + GAP_SAMPLES for file in files) - GAP_SAMPLES


def _each(readers: Iterable[Callable[[], Utterance]]) -> list[Utterance]:
    """Reports several faults at once, so that a large corpus is not mended one start at a time."""
    utterances, faults = [], []
    for read in readers:
        try:
            utterances.append(read())
        except InputError as error:
            faults.append(str(error))
            if len(faults) > _SHOWN_FAULTS:
                faults[-1] = "There are more faults after these."
                break
    if faults:
        raise InputError("\n".join(faults))
    return utterances


def clean_text(value: Any, name: str) -> str:
    """Stripped, with composed accents and plain spaces and line ends. It may be empty, or a whole number."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"{name} should be some text, not {reprlib.repr(value)}.")
    text = unicodedata.normalize("NFC", str(value).replace("\r\n", "\n").replace("\xa0", " ").strip())
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{name} has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError:  # A command line in another encoding.
        raise InputError(f"{name} is not UTF-8 text: {reprlib.repr(text)}.") from None
    return text


def _optional_text(record: dict[str, Any], key: str) -> str:
    return "" if record.get(key) is None else clean_text(record[key], repr(key))


def _name(value: Any, what: str) -> str:
    if not (name := clean_text(value, what)):
        raise InputError(f"{what} is empty; it should name a sound file.")
    return str(portable(name))
