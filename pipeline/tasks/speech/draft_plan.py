"""Which source drafts the answer to each question. The training answers alone decide it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pipeline.core.errors import listed
from pipeline.tasks.speech.annotations import Utterance, is_recognition
from pipeline.tasks.speech.metrics import normalize
from pipeline.tasks.speech.prompts import SLOT, PromptTable

CTC, CLASSIFIER, TRANSCRIPT = SOURCES = "ctc", "classifier", "transcript"

_MOST_WORDS, _LEAST_WORD_COUNT, _WORD_COVERAGE = 1000, 2, 0.98
_MOST_ANSWERS, _LEAST_ANSWER_COUNT, _ANSWER_COVERAGE = 100, 5, 0.95
_MOST_QUESTIONS, _LEAST_EXAMPLES = 32, 20
_STYLE_SHARE = 0.9
_STYLES = {"lower": normalize, "upper": lambda text: normalize(text).upper(), "written": str}


@dataclass(frozen=True)
class DraftPlan:
    """Its fields are JSON, and a run keeps them."""

    sources: Sequence[str]
    ctc_tasks: Sequence[str]
    words: Sequence[str]
    """What the CTC head tells apart."""
    answers: Sequence[Sequence[str]]
    """[task, question, answer] for each row of the classifier."""
    style: str
    """How the training transcripts are written."""
    usual: Sequence[str]
    """The most frequent [task, question]."""

    @classmethod
    def of(cls, train: Sequence[Utterance], sources: Collection[str]) -> "DraftPlan":
        asked: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for one in train:
            asked[one.task, one.question][one.text or ""] += 1
        questions = sorted(asked, key=lambda key: (-asked[key].total(), key))
        spoken: Counter[str] = Counter()
        for key in questions:
            spoken.update(asked[key] if is_recognition(key[0]) else ())
        counts = Counter(word for text in spoken.elements() for word in text.split())
        words = _closed(counts, _MOST_WORDS, _LEAST_WORD_COUNT, _WORD_COVERAGE) if CTC in sources else []
        ctc_tasks = sorted({task for task, _ in asked if words and is_recognition(task)})
        answers = [
            [*key, answer]
            for key in questions[:_MOST_QUESTIONS]
            if CLASSIFIER in sources and key[0] not in ctc_tasks
            for answer in _closed(asked[key], _MOST_ANSWERS, _LEAST_ANSWER_COUNT, _ANSWER_COVERAGE)
        ]
        usual = list(questions[0]) if questions else ["", ""]
        return cls(sorted(sources), ctc_tasks, words, sorted(answers), _style_of(spoken), usual)

    def rows(self, task: str, question: str) -> list[int]:
        """The classifier's rows for this question."""
        return self._rows.get((task, question), [])

    @functools.cached_property
    def _rows(self) -> dict[tuple[str, str], list[int]]:
        rows = defaultdict(list)
        for row, (task, question, _) in enumerate(self.answers):
            rows[task, question].append(row)
        return rows

    def source(self, task: str, question: str) -> str:
        """One of `SOURCES`, or "" if none drafts this question."""
        if task in self.ctc_tasks:
            return CTC
        if self.rows(task, question):
            return CLASSIFIER
        return TRANSCRIPT if TRANSCRIPT in self.sources else ""

    def question_like(self, prompt: str, tables: Sequence[PromptTable]) -> Sequence[str]:
        """The [task, question] that a free prompt spells out, or else the usual one."""
        for table in tables:
            for task, question in [*self._rows, *((task, "") for task in table)]:
                if prompt in (own.replace(SLOT, question) for own in table.get(task, ())):
                    return [task, question]
        return self.usual

    def restyle(self, transcript: str) -> str:
        """Without the case and punctuation that the answers lack, the language model has less to learn."""
        return _STYLES[self.style](transcript)

    def labels(self) -> list[str]:
        """All that the heads tell apart, in the order of their rows. `init_from` compares these."""
        return [*(f"word: {word}" for word in self.words), *(" | ".join(entry) for entry in self.answers)]

    def note(self, drafted: Mapping[tuple[str, str], int]) -> str:
        """`drafted` counts the records of each (task, source)."""
        names = {
            CTC: f"a CTC head over {len(self.words):,} words",
            CLASSIFIER: "a classifier",
            TRANSCRIPT: "Whisper's transcript",
            "": "nothing",
        }
        shares = (f"{task} by {names[source]} ({count:,})" for (task, source), count in drafted.items())
        return f"Answers are drafted (config.model.drafts): {listed(shares)}"


def _closed(counts: Counter[str], most: int, least: int, coverage: float) -> list[str]:
    """The frequent items, if they make up nearly all of the data. New data will then hold few others."""
    kept = [item for item, count in counts.most_common(most) if count >= least]
    is_closed = sum(counts[item] for item in kept) >= coverage * counts.total()
    return sorted(kept) if is_closed and counts.total() >= _LEAST_EXAMPLES else []


def _style_of(texts: Counter[str]) -> str:
    for style, restyle in _STYLES.items():
        if (
            sum(count for text, count in texts.items() if restyle(text) == text)
            > _STYLE_SHARE * texts.total()
        ):
            return style
    return "written"
