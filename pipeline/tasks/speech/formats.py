"""The annotation formats. Each gives records that hold a sound file's path and its text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, listed
from pipeline.data import records
from pipeline.data.audio import AUDIO_SUFFIXES
from pipeline.data.files import folded, list_files, subfolders
from pipeline.data.records import Tally, located
from pipeline.data.splits import split_of
from pipeline.data.tables import read_table
from pipeline.data.text import read_json, read_json_records, read_lines, read_text, starts_json_lines
from pipeline.tasks.speech import lhotse

SALMONN = "salmonn"
LAYOUTS = {
    SALMONN: 'train.json, holding {"annotation": [{"path": ..., "text": ...}]}',
    "manifest": "train_manifest.json or train.jsonl, with audio_filepath and text on each line (NeMo)",
    "lhotse": "cuts_train.jsonl.gz, or supervisions_train.jsonl.gz beside recordings_train.jsonl.gz",
    "table": "train.tsv with path and sentence (Common Voice), or metadata.csv with file_name and text",
    "librispeech": "train-clean-100/SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt beside the sound files",
}
PATH_FIELDS = (
    "audio_filepath",
    "path",
    "file_name",
    "filename",
    "wav_filename",
    "audio_path",
    "audio",
    "file",
)
TEXT_FIELDS = ("text", "sentence", "transcription", "transcript")
JSON_SUFFIXES = (".json", ".jsonl")
TABLE_SUFFIXES = (".csv", ".tsv")

_TRANSCRIPTS = ".trans.txt"
_SOUND_FILE = re.compile("|".join(map(re.escape, sorted(AUDIO_SUFFIXES))), re.IGNORECASE)
_MOST_TITLE_ROWS = 10

Records = list[tuple[str, Any]]
"""(the file and the place in it, for messages; the record)"""


def suffix_of(path: Path) -> str:
    """In lower case, and without .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_annotation_file(path: Path) -> bool:
    """By its name alone."""
    return suffix_of(path) in (*JSON_SUFFIXES, *TABLE_SUFFIXES) and not path.is_dir()


def format_of(path: Path, text_field: str) -> str | None:
    """The format of a file or a folder, found without parsing it. None if it holds no annotations."""
    if path.is_dir():
        return "librispeech" if any(_transcripts(path)) else None
    text = read_text(path)
    if suffix_of(path) in TABLE_SUFFIXES:
        start = "\n".join(text[:10_000].strip().splitlines()[:_MOST_TITLE_ROWS])
        cells = {column_key(cell.strip('"')) for cell in re.split(r"\s*[\n\t;,]\s*", start)}
        has_text = cells & {*TEXT_FIELDS, column_key(text_field)} - {""}
        return "table" if has_text and cells & set(PATH_FIELDS) else None
    paths = [name for name in PATH_FIELDS if re.search(rf'"{name}"\s*:', text)]
    if '"recording_id"' in text and not paths:
        return "lhotse"
    # SALMONN's one object may stand on one line too.
    lines = starts_json_lines(text) and ("\n" in text.strip() or '"annotation' not in text)
    lines = lines or suffix_of(path) == ".jsonl"
    if paths and (lines or ("path" not in paths and text.lstrip().startswith("["))):
        return "manifest"
    # A file that is named after a split is meant as annotations, and its reader says what it lacks.
    return ("manifest" if lines else SALMONN) if "path" in paths or split_of(path.stem) else None


def read(path: Path, name: str, tally: Tally) -> Records:
    """`name` is the format."""
    if name == SALMONN:
        found = _read_salmonn(path)
    elif name == "table":
        found = _read_table(path, tally)
    elif name == "librispeech":
        found = _read_librispeech(path, tally)
    else:
        found = lhotse.read(path, tally) if name == "lhotse" else read_json_records(path)
    if not found:
        raise InputError(f"{path}: it has no records.")
    return found


def column_key(heading: str) -> str:
    return records.name_key(heading).replace(" ", "_")


def unrecognised(root: Path, wanted: str) -> InputError:
    layouts = [f"  {name}: {layout}" for name, layout in LAYOUTS.items() if wanted in ("auto", name)]
    heading = f"{root} holds no speech annotations (config.data.format={wanted}). Name a folder with:"
    return InputError(
        "\n".join([heading, *layouts, "config.data.text_field names a text column that has another name."])
    )


def _read_salmonn(path: Path) -> Records:
    content = read_json(path)
    with located(path):
        found = content if isinstance(content, list) else records.field(content, "annotation")
        numbered = enumerate(records.sequence(found, "'annotation'"), start=1)
    return [(f"{path}, record {number}", record) for number, record in numbered]


def _read_table(path: Path, tally: Tally) -> Records:
    # Common Voice quotes nothing, so there a sentence's own open quote must not swallow the rows after it.
    table = read_table(path, starts_row=_SOUND_FILE.search)
    starts = [[column_key(cell) for cell in row.cells] for row in table.rows[:_MOST_TITLE_ROWS]]
    first = next((at for at, keys in enumerate(starts) if set(keys) & set(PATH_FIELDS)), None)
    if first is None:
        raise InputError(f"{path}: its header should have a column called {listed(PATH_FIELDS)}.")
    header, found = starts[first], []
    named = [key for key in header if key]
    if len(set(named)) < len(named):
        raise InputError(f"{path}: two columns have the same name ({listed(named)}). Rename one.")
    tally.add("Lines above a table's header, skipped", path.name, first)
    tally.add("Tables read as CSV, less the quotes around their cells", path.name, table.unquoted)
    for number, cells in table.rows[first + 1 :]:
        if any(map(str.strip, cells[len(header) :])):
            if header[-1] not in TEXT_FIELDS:
                raise InputError(
                    f"{path}, line {number}: there are {len(cells)} fields for {len(header)} columns. Put a "
                    f"text that holds {table.delimiter!r} in double quotes."
                )
            cells = [*cells[: len(header) - 1], table.delimiter.join(cells[len(header) - 1 :])]
        found.append(
            (f"{path}, line {number}", {key: cell for key, cell in zip(header, cells, strict=False) if key})
        )
    return found


def _transcripts(folder: Path) -> Iterator[Path]:
    chapters = (chapter for speaker in _subfolders(folder) for chapter in _subfolders(speaker))
    texts = (path for chapter in chapters for path in list_files(chapter, {".txt"}))
    return (path for path in texts if folded(path.name).endswith(_TRANSCRIPTS))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if not path.name.startswith("_")]


def _read_librispeech(folder: Path, tally: Tally) -> Records:
    """Each chapter has a file of lines "ID TEXT". The paths start with the folder's own name."""
    found = []
    for path in sorted(_transcripts(folder)):
        # People convert the FLAC files and keep both.
        files = sorted(
            list_files(path.parent, AUDIO_SUFFIXES), key=lambda file: file.suffix.lower() == ".flac"
        )
        sounds = {folded(file.stem): file for file in files}
        unused = dict(sounds)
        for number, line in read_lines(path):
            name, *text = line.split(maxsplit=1)
            if folded(name) not in sounds:
                raise InputError(f"{path}, line {number}: no sound file beside it is called {name[:200]!r}.")
            sound = sounds[folded(name)]
            unused.pop(folded(name), None)
            written = Path(folder.absolute().name, sound.relative_to(folder)).as_posix()
            found.append((f"{path}, line {number}", {"path": written, "text": "".join(text)}))
        for file in unused.values():
            tally.add("Sound files that no transcript has, left out", file.name)
    return found
