"""SALMONN's annotation files, and the sound that a record stands for."""

import reprlib
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.audio import AudioInfo, audio_info, read_audio
from pipeline.data.files import find_path, portable
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json
from pipeline.tasks.speech.framing import RATE

DEFAULT_TASK = "asr"
UNANNOTATED = "--data"
GAP_SAMPLES = RATE // 10
MAX_TEXT_CHARACTERS = 100_000
_SHOWN_FAULTS = 5
_FIELDS = {"path", "text", "task", "Q", "expand_wav"}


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

    @property
    def id(self) -> str:
        return self.names[0]


def read_samples(utterance: Utterance, max_samples: int) -> np.ndarray:
    """float32 [samples] at 16 kHz: the files joined by short silences. Nothing past the limit is read."""
    pieces: list[np.ndarray] = []
    room = max_samples
    with located(utterance.where):
        for file in utterance.files:
            if room > 0:
                pieces += [read_audio(file, RATE, room), np.zeros(GAP_SAMPLES, np.float32)]
                room -= len(pieces[-2]) + GAP_SAMPLES
    whole = len(pieces) == 2 * len(utterance.files)
    return np.concatenate(pieces[:-1] if whole else pieces)[:max_samples]


class AnnotationReader:
    """Reads every sound file's header, once, so that a bad one stops the run before it trains."""

    def __init__(self, root: Path, tally: Tally) -> None:
        self._root, self._tally = root, tally
        self._headers: dict[Path, AudioInfo] = {}

    def annotations(self, path: Path, labelled: bool) -> list[Utterance]:
        content = read_json(path)
        with located(path):
            listed = content if isinstance(content, list) else records.field(content, "annotation")
            if not records.sequence(listed, "'annotation'"):
                raise InputError("it has no records.")
        return _each(
            partial(self._record, record, path.parent, f"{path}, record {number}", labelled)
            for number, record in enumerate(listed, start=1)
        )

    def sounds(self, paths: Iterable[Path]) -> list[Utterance]:
        """Sound files under the root that no annotation describes."""
        return _each(partial(self._sound, path) for path in paths)

    def _sound(self, path: Path) -> Utterance:
        name = path.relative_to(self._root).as_posix().encode(errors="backslashreplace").decode()
        return Utterance((name,), (path,), self._length((path,)), UNANNOTATED)

    def _record(self, record: Any, folder: Path, where: str, labelled: bool) -> Utterance:
        with located(where):
            first, more = records.field(record, "path"), record.get("expand_wav") or []
            more = [more] if isinstance(more, str) else records.sequence(more, "'expand_wav'")
            names = (_name(first, "'path'"), *(_name(name, "each of 'expand_wav'") for name in more))
            files = tuple(self._find(name, folder) for name in names)
            task, question = (
                "" if record.get(key) is None else clean_text(record[key], repr(key)) for key in ("task", "Q")
            )
            text = clean_text(records.field(record, "text"), "'text'") if labelled else None
            for key in sorted(record.keys() - _FIELDS):
                self._tally.add("Fields that are not read", ascii(key))
            if text == "":
                self._tally.add("Records with an empty text, whose answer is the end token alone", names[0])
            return Utterance(names, files, self._length(files), where, task or DEFAULT_TASK, question, text)

    def _find(self, name: str, folder: Path) -> Path:
        try:
            found = find_path(folder, name) or find_path(self._root, name)
        except OSError as error:
            raise InputError(f"{reprlib.repr(name)} cannot be opened: {error.strerror}.") from None
        if found is None:
            raise InputError(
                f"{folder / name} does not exist. A path is absolute, or starts from the annotation "
                "file's folder or from config.data.root."
            )
        return found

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


def _name(value: Any, what: str) -> str:
    if not (name := clean_text(value, what)):
        raise InputError(f"{what} is empty; it should name a sound file.")
    return str(portable(name))
