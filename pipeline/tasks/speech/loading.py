"""From the config and the request to utterances and their prompts."""

import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError, did_you_mean, listed
from pipeline.core.task import Request
from pipeline.data.audio import AUDIO_SUFFIXES
from pipeline.data.files import exists, find_path, list_files
from pipeline.data.overlaps import Listing, report_overlaps
from pipeline.data.readings import Reading, read_or_recall
from pipeline.data.records import Tally
from pipeline.data.roots import data_root
from pipeline.data.selection import requested_splits, whole_split
from pipeline.data.splits import keys_for, split_of
from pipeline.tasks.speech import demo, formats, pieces
from pipeline.tasks.speech.annotations import (
    UNANNOTATED,
    AnnotationReader,
    Part,
    Piece,
    Utterance,
    is_recognition,
)
from pipeline.tasks.speech.framing import RATE
from pipeline.tasks.speech.prompts import (
    DEFAULT_PROMPTS,
    SLOT,
    Prompter,
    PromptTable,
    free_prompt,
    read_prompts,
)
from pipeline.tasks.speech.splits import Corpus, Splits, is_prompts

log = logging.getLogger(__name__)

FREE_TASK = "prompt"


@dataclass(frozen=True)
class Data:
    splits: Mapping[str, Sequence[Utterance]]
    train_prompter: Prompter
    test_prompter: Prompter
    """It has one prompt for each task."""
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)

    def prompter(self, split: str) -> Prompter:
        return self.train_prompter if split == "train" else self.test_prompter

    def notes(self) -> list[str]:
        return self.findings

    def utterances(self) -> Iterator[Utterance]:
        return itertools.chain.from_iterable(self.splits.values())

    def asked(self) -> dict[tuple[str, str], int]:
        """The number of records of each (task, question), over all splits."""
        return self.reading.derive(
            lambda: dict(Counter((one.task, one.question) for one in self.utterances())), "asked"
        )

    def digest(self) -> str:
        """Identifies the annotations and prompts by content, wherever they lie and however they are saved."""
        tables = [self.train_prompter.table, self.test_prompter.table]
        hashed = hashlib.sha256(json.dumps(tables, sort_keys=True).encode())
        for name, utterances in self.splits.items():
            for one in utterances:
                stems = [Path(file).stem for file in one.names]
                about = [name, stems, one.samples, one.task, one.question, one.text, *(one.part or ())]
                hashed.update(json.dumps(about).encode())
        return hashed.hexdigest()[:32]


def load_data(config: Any, request: Request) -> Data:
    if request.assets and request.mode == "export":
        return Data({}, Prompter(config.data.template, {}), Prompter(config.data.template, {}))
    count = config.data.demo_size
    write_demo = partial(demo.write_splits, clips=count) if count else None
    source = data_root(config, request, f"speech-v{demo.VERSION}-{count}", write_demo)
    data = read_or_recall(
        _read,
        source,
        config,
        request,
        types=(Data, Part, Piece, Prompter, Utterance),
        keys=("predict.task", "predict.prompt", "predict.piece_seconds"),
        libraries=("soundfile",),
    )
    for warning in data.warnings:
        log.warning("%s", warning)
    return data


def _read(source: Path, config: Any, request: Request) -> Data:
    tally, template = Tally(), config.data.template
    warnings: list[str] = []
    if source.is_file() and request.data is None:
        raise InputError(
            f"config.data.root={source} should be a folder. Give its folder, and name the file in "
            "config.data.train."
        )
    root = _root_of(source, config.data.root)
    reader = AnnotationReader(root, config.data, tally)
    splits = _chosen_splits(source, reader, config.data, request, tally)
    report_overlaps(splits, _listing, tally, "Records", "sound")
    # Only SALMONN's layout has prompt files of its own. The other formats hold transcripts.
    default = DEFAULT_PROMPTS if reader.formats.keys() - {formats.SALMONN} else {}
    train_table, test_table = _prompt_tables(root, config.data, request, default, tally, warnings)
    max_samples = round(config.data.max_seconds * RATE)
    if request.mode == "predict":
        if config.predict.prompt and not test_table:
            warnings.append(
                "This run was trained without prompts, so it may not follow config.predict.prompt."
            )
        splits["predict"], test_table = _as_asked(splits["predict"], test_table, config.predict)
        if piece_samples := min(round(config.predict.piece_seconds * RATE), max_samples):
            splits["predict"] = _in_pieces(splits["predict"], max_samples, piece_samples, tally)

    data = Data(splits, Prompter(template, train_table), Prompter(template, test_table))
    for name, utterances in splits.items():
        prompter, key = data.prompter(name), f"data.{'train' if name == 'train' else 'test'}_prompts"
        for utterance in utterances:
            prompter.check(utterance, key, tally)
            if utterance.samples > max_samples:
                tally.add(
                    f"Clips of {name} cut to config.data.max_seconds={config.data.max_seconds:g}",
                    f"{utterance.id} of {utterance.samples / RATE:.2f} s",
                )
    return replace(
        data, findings=[*map(_describe, splits, splits.values()), *tally.lines()], warnings=warnings
    )


def _in_pieces(utterances: list[Utterance], max_samples: int, most: int, tally: Tally) -> list[Utterance]:
    """Only transcripts can be joined again, so the long recordings of other tasks are still cut."""
    result = []
    for one in utterances:
        is_split = one.samples > max_samples and is_recognition(one.task)
        tally.add("Recordings transcribed in pieces (config.predict.piece_seconds)", one.id, is_split)
        result += pieces.split(one, most) if is_split else [one]
    return result


def _describe(name: str, utterances: Sequence[Utterance]) -> str:
    tasks = Counter(utterance.task for utterance in utterances).most_common()
    minutes = sum(utterance.samples for utterance in utterances) / RATE / 60
    shares = listed(f"{task} {count:,}" for task, count in tasks)
    return f"{name}: {len(utterances):,} record(s), {minutes:,.1f} minutes ({shares})"


def _root_of(source: Path, configured: str) -> Path:
    """An annotation file that lies under `data.root` keeps that root, which its paths may start from."""
    if source.is_dir():
        return source
    root = Path(configured).expanduser()
    is_under = configured and exists(root) and source.resolve().is_relative_to(root.resolve())
    inside = is_under and formats.is_annotation_file(source)
    return root if inside else source.parent


def _prompt_tables(
    root: Path, data: Any, request: Request, default: PromptTable, tally: Tally, warnings: list[str]
) -> tuple[PromptTable, PromptTable]:
    """(for training, for all else). A run keeps its prompts, unless `data.test_prompts` has been changed."""
    if request.assets:
        stored = request.assets["prompts"]
        if data.test_prompts == stored["test_file"]:
            return stored["train"], stored["test"]
        train = stored["train"]
    else:
        train = _read_table(root, "train", data.train_prompts, tally)
    test = _read_table(root, "test", data.test_prompts, tally)
    if not train and not test:
        if default and data.train_prompts != "none" and not request.assets:
            tally.add(
                "Tasks given the default prompts (config.data.train_prompts)", listed(default), len(default)
            )
            return default, {task: prompts[:1] for task, prompts in default.items()}
        if data.train_prompts != "none":
            warnings.append(
                f"There is no prompt file in {root}, so the model gets the audio alone and cannot tell tasks "
                "apart. Name one in config.data.train_prompts, or set that to none."
            )
        return {}, {}
    if not train and request.mode in ("train", "check"):
        warnings.append(
            "There are no training prompts (config.data.train_prompts): the test prompts are used."
        )
    if lacking := [task for task in train if task not in test]:
        warnings.append(
            f"There is no test prompt (config.data.test_prompts) for {listed(lacking)}: the first training "
            "prompt is used."
        )
    for task, prompts in test.items():
        tally.add("Test prompts after a task's first, which are not used", task, len(prompts) - 1)
    return train or test, {task: prompts[:1] for task, prompts in {**train, **test}.items()}


def _read_table(root: Path, split: str, name: str, tally: Tally) -> PromptTable:
    key = f"config.data.{split}_prompts"
    if name == "none":
        return {}
    if name:
        path = find_path(root, name) or Path(name).expanduser()
        if not path.is_file():
            hint = did_you_mean(name, [file.name for file in list_files(root, {".json"})])
            raise InputError(f"{key}={name!r}: there is no such file under {root} or {Path.cwd()}.{hint}")
        return read_prompts(path, tally)
    found = [
        path for path in list_files(root, {".json"}) if is_prompts(path) and split_of(path.stem) == split
    ]
    if len(found) > 1:
        raise InputError(f"{listed(found)} all look like {split} prompts. Name one in {key}.")
    return read_prompts(found[0], tally) if found else {}


def _chosen_splits(
    source: Path, reader: AnnotationReader, data: Any, request: Request, tally: Tally
) -> Splits:
    if request.mode == "predict":
        return {"predict": _unlabelled(source, reader)}
    if source.is_file():
        if source.suffix.lower() in AUDIO_SUFFIXES:
            raise InputError(
                f"--data={source} has no text to score. Give its annotations, or use --mode=predict."
            )
        return {request.split or "all": reader.annotations(source, labelled=True)}
    corpus = Corpus(source, keys_for(source, data, request), reader)
    if whole_split(request):
        return {"all": corpus.everything()}
    divided = partial(corpus.splits, request, tally)
    return requested_splits(request, source, corpus.everything, divided, tally, scores_untrained=True)


def _listing(one: Utterance) -> Listing:
    return Listing(one.name, one.files, question=(one.task, one.question, one.part), labels=one.text)


def _unlabelled(source: Path, reader: AnnotationReader) -> list[Utterance]:
    if source.is_file():
        annotated = formats.is_annotation_file(source)
        return reader.annotations(source, labelled=False) if annotated else reader.sounds([source])
    if not (paths := list_files(source, AUDIO_SUFFIXES, recursive=True)):
        raise InputError(
            f"--data={source} has no sound files ({listed(sorted(AUDIO_SUFFIXES))}). "
            "Give a sound file, a folder of them, or an annotation file."
        )
    return reader.sounds(paths)


def _as_asked(
    utterances: list[Utterance], table: PromptTable, predict: Any
) -> tuple[list[Utterance], PromptTable]:
    """The utterances and prompts after `predict.task` or `predict.prompt`."""
    task = predict.task
    if predict.prompt:
        task, table = FREE_TASK, {FREE_TASK: [free_prompt(predict.prompt)]}
    elif task and task not in table:
        known = f"It has prompts for {listed(table)}." if table else "It was trained without prompts."
        raise InputError(
            f"config.predict.task={task!r} is not a task of this run.{did_you_mean(task, table)} {known} "
            "For another instruction, use config.predict.prompt."
        )
    elif table and not task and utterances[0].where == UNANNOTATED and utterances[0].task not in table:
        raise InputError(
            f"Choose among {listed(table)} with config.predict.task, or set config.predict.prompt."
        )
    if task and SLOT in table[task][0] and not any(one.question for one in utterances):
        raise InputError(
            f"The prompt {table[task][0]!r} needs a question, and --data has no Q. "
            "Ask it with --config.predict.prompt='QUESTION'."
        )
    return [replace(one, task=task) for one in utterances] if task else utterances, table
