"""The CTC head and the classifier, which are fitted to Whisper's frozen features before the first step."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict

import torch
from torch import Tensor, nn

from pipeline.data.order import generators_seeded
from pipeline.tasks.speech.annotations import Utterance, read_parts
from pipeline.tasks.speech.classifier import Classifier, describe_parts
from pipeline.tasks.speech.ctc import CtcHead
from pipeline.tasks.speech.draft_plan import CTC, DraftPlan
from pipeline.tasks.speech.features import sound_key
from pipeline.tasks.speech.framing import RATE
from pipeline.tasks.speech.whisper import Whisper

log = logging.getLogger(__name__)

_VERSION = 1  # Raise it when a fit changes.
# What one fit reads is held in memory, so larger data is sampled.
_MOST_RECORDS, _MOST_SAMPLES = 4000, 3 * 3600 * RATE

Features = Sequence[dict[str, Tensor]]
"""What `Whisper.features` gives for each of a record's files."""


class Heads(nn.Module):
    """They compute on the CPU and in float32, so a draft does not depend on the run's precision."""

    def __init__(self, plan: DraftPlan, whisper: Whisper) -> None:
        super().__init__()
        self.plan = plan
        self.ctc = CtcHead(whisper.width, len(plan.words))
        self.classifier = Classifier(whisper.statistics_width, len(plan.answers))
        self.eval()

    def draft(self, task: str, question: str, features: Features) -> str:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if self.plan.source(task, question) == CTC:
                return " ".join(self.plan.words[word] for word in self.ctc.recognise(_frames(features)))
            rows = self.plan.rows(task, question)
            return self.plan.answers[rows[self.classifier(_statistics(features))[rows].argmax()]][2]

    def fit(
        self, train: Sequence[Utterance], whisper: Whisper, max_samples: int, steps: int, seed: int
    ) -> None:
        """The result is cached by all that decides it, so a resumed run or another trial does not wait."""
        plan, known = self.plan, set(self.plan.words)

        def suits_ctc(one: Utterance) -> bool:
            """The text of a clip that is cut has words that are not heard."""
            is_whole = one.samples <= max_samples
            return one.task in plan.ctc_tasks and is_whole and known.issuperset((one.text or "").split())

        spoken = _sample([one for one in train if suits_ctc(one)], max_samples)
        closed = {tuple(entry) for entry in plan.answers}
        asked: dict[tuple[str, str], list[Utterance]] = {}
        for one in train:
            if (one.task, one.question, one.text) in closed:
                asked.setdefault((one.task, one.question), []).append(one)
        asked = {key: _sample(records, max_samples) for key, records in asked.items()}
        if not (records := [*spoken, *(one for group in asked.values() for one in group)]):
            return

        def fitted() -> dict[str, Tensor]:
            log.info("Fitting the heads that draft answers, on %s records.", f"{len(records):,}")

            def features_of(one: Utterance) -> Features:
                return [whisper.features(torch.from_numpy(part)) for part in read_parts(one, max_samples)]

            with generators_seeded("heads", seed), torch.enable_grad():
                self._fit_ctc(spoken, features_of, steps, seed)
            for key, group in asked.items():
                self._fit_classifier(key, group, features_of)
            return self.state_dict()

        digest = hashlib.sha256(json.dumps([_VERSION, asdict(plan), steps, seed]).encode())
        for one in records:
            sounds = [sound_key(torch.from_numpy(part)) for part in read_parts(one, max_samples)]
            digest.update(json.dumps([sounds, one.task, one.question, one.text]).encode())
        self.load_state_dict(whisper.cache.fetch(digest.hexdigest()[:32], fitted))

    def _fit_ctc(
        self,
        records: Sequence[Utterance],
        features_of: Callable[[Utterance], Features],
        steps: int,
        seed: int,
    ) -> None:
        self.ctc = CtcHead(
            self.ctc.frame_width, len(self.plan.words)
        ).eval()  # It starts from the seed alone.
        if records:
            index = {word: number for number, word in enumerate(self.plan.words)}
            targets = [[index[word] for word in (one.text or "").split()] for one in records]
            self.ctc.fit([_frames(features_of(one)) for one in records], targets, steps, seed)

    def _fit_classifier(
        self,
        asked: tuple[str, str],
        records: Sequence[Utterance],
        features_of: Callable[[Utterance], Features],
    ) -> None:
        rows = self.plan.rows(*asked)
        answers = [self.plan.answers[row][2] for row in rows]
        features = torch.stack([_statistics(features_of(one)) for one in records])
        choices = torch.tensor([answers.index(one.text or "") for one in records])
        accuracy = self.classifier.fit(rows, features, choices)
        log.info(
            "The classifier for %s has a leave-one-out accuracy of %.3f.", " ".join(asked).strip(), accuracy
        )


def _frames(features: Features) -> Tensor:
    return torch.cat([part["frames"] for part in features])


def _statistics(features: Features) -> Tensor:
    return describe_parts([part["statistics"] for part in features])


def _sample(records: list[Utterance], max_samples: int) -> list[Utterance]:
    """A fixed random share of the records, as large as one fit takes."""
    samples = sum(min(one.samples, max_samples) for one in records)
    count = min(_MOST_RECORDS, len(records) * _MOST_SAMPLES // max(samples, 1))
    chosen = torch.randperm(len(records), generator=torch.Generator().manual_seed(0))[:count]
    return [records[index] for index in sorted(chosen.tolist())]
