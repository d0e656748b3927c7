"""Drafts: a first answer, as text after the audio tokens, which the language model may copy or amend."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import InputError
from pipeline.core.task import Task
from pipeline.data.padding import Buckets
from pipeline.tasks.speech import baselines, batches
from pipeline.tasks.speech.annotations import Utterance, read_parts, read_samples
from pipeline.tasks.speech.batches import Batch
from pipeline.tasks.speech.draft_plan import TRANSCRIPT, DraftPlan
from pipeline.tasks.speech.examples import Example, Speller
from pipeline.tasks.speech.features import FeatureStore
from pipeline.tasks.speech.heads import Heads
from pipeline.tasks.speech.loading import FREE_TASK
from pipeline.tasks.speech.model import Salmonn
from pipeline.tasks.speech.parts import RANDOM
from pipeline.tasks.speech.prompts import free_prompt
from pipeline.tasks.speech.whisper import Whisper


def collate(examples: Sequence[Example], buckets: Buckets | None = None) -> Batch:
    """A worker cannot draft, so the batch keeps what `Drafter.encode` needs to lay its rows out again."""
    return {**batches.collate(examples, buckets), "examples": list(examples), "buckets": buckets}


class Drafter:
    def __init__(
        self,
        plan: DraftPlan,
        whisper: Whisper | None,
        heads: Heads,
        features: FeatureStore,
        speller: Speller,
        aliases: Mapping[str, Sequence[str]],
    ) -> None:
        """
        Args:
            whisper: None where only shapes matter. Each answer then stands in for its draft.
            aliases: A task that was not trained -> the [task, question] that it is drafted as.
        """
        self.plan, self._whisper, self._features, self._speller = plan, whisper, features, speller
        self._heads, self._aliases = copy.deepcopy(heads), aliases

    def prepare(self, model: Salmonn) -> None:
        """Takes a copy of the run's heads, which may be on another device, or sharded."""
        self._features.prepare(model)
        if self._whisper:
            self._heads.load_state_dict(model.heads.state_dict())

    def encode(self, model: Salmonn, batch: Batch) -> Batch:
        """The batch with a draft in each row. Outside training, `drafts` also has them as text."""
        examples = batch["examples"]
        drafts = [self._draft(one.utterance, model.framing.max_samples) for one in examples]
        drafted = [
            one if draft is None else replace(one, after=self._speller.draft(draft) + one.after)
            for one, draft in zip(examples, drafts, strict=True)
        ]
        batch = self._features.encode(model, batches.collate(drafted, batch["buckets"]))
        return batch if examples[0].training else {**batch, "drafts": drafts}

    def drafted_as(self, task: str, question: str) -> Sequence[str]:
        return self._aliases.get(task, (task, question))

    def _draft(self, utterance: Utterance, max_samples: int) -> str | None:
        task, question = self.drafted_as(utterance.task, utterance.question)
        if not (source := self.plan.source(task, question)):
            return None
        if self._whisper is None:
            return utterance.text or ""
        if source == TRANSCRIPT:
            wave = torch.from_numpy(read_samples(utterance, max_samples))
            return self.plan.restyle(self._whisper.transcribe(wave))
        parts = map(torch.from_numpy, read_parts(utterance, max_samples))
        return self._heads.draft(task, question, [self._whisper.features(part) for part in parts])


def usable_sources(settings: Any, whisper: Callable[[], Whisper]) -> tuple[list[str], list[str]]:
    """Those of `config.model.drafts` that this Whisper can serve, and a note on any others."""
    sources = list(settings.drafts)
    if sources and settings.whisper == RANDOM:
        return [], [f"No answer is drafted, since config.model.whisper={RANDOM} is not pretrained."]
    # A hub model may only be out of reach for now, which must not change what a run is.
    is_folder = Path(settings.whisper).expanduser().is_dir()
    if TRANSCRIPT in sources and is_folder and (lack := whisper().lack()):
        others = [source for source in sources if source != TRANSCRIPT]
        return others, [f"No draft is Whisper's transcript, since {lack}."]
    return sources, []


def choose_plan(
    sources: Sequence[str], train: Sequence[Utterance], stored: Mapping[str, Any] | None
) -> DraftPlan | None:
    """A run keeps its plan among its `stored` assets, since its language model relies on those drafts."""
    if not stored:
        return DraftPlan.of(train, set(sources)) if sources else None
    plan = DraftPlan(**stored["drafts"]) if "drafts" in stored else None
    if set(trained := tuple(plan.sources if plan else ())) != set(sources):
        raise InputError(
            f"This run was trained with config.model.drafts={trained}. It needs that value, and a "
            "config.model.whisper that is as complete as it was then."
        )
    return plan


def aliases(plan: DraftPlan, prompt: str, stored: Mapping[str, Any] | None) -> dict[str, Sequence[str]]:
    """For `Drafter`. `prompt` is the free prompt, if there is one."""
    tables = [stored["prompts"][kind] for kind in ("test", "train")] if stored else []
    return {FREE_TASK: plan.question_like(free_prompt(prompt), tables)} if prompt else {}


def with_drafts(
    task: Task,
    drafter: Drafter,
    asked: Mapping[tuple[str, str], int],
    whisper: Whisper,
    buckets: Buckets | None,
) -> Task:
    """`asked` counts the records of each (task, question). The task's model must have its `heads`."""
    plan, sources = drafter.plan, Counter[tuple[str, str]]()
    for (name, question), count in asked.items():
        sources[name, plan.source(*drafter.drafted_as(name, question))] += count
    if any(source == TRANSCRIPT for _, source in sources) and (lack := whisper.lack()):
        raise InputError(
            f"Drafts need Whisper's transcript, and {lack}. Name a complete model, or take "
            f"{TRANSCRIPT} out of config.model.drafts."
        )
    return replace(
        task,
        collate_fn=collate,
        bucket_fn=partial(collate, buckets=buckets) if buckets else None,
        prepare_fn=drafter.prepare,
        encode_fn=drafter.encode,
        freeze=[*task.freeze, "heads"],
        baselines={**task.baselines, "draft alone": baselines.draft_baseline},
        assets={**task.assets, "drafts": asdict(plan), "draft_labels": plan.labels()},
        notes=[*task.notes, *([plan.note(sources)] if sources else [])],
        # With any other label, `init_from` keeps the heads that were fitted to this data.
        label_axes={**task.label_axes, "heads": {0: "draft_labels"}},
        statistics=["heads"],
    )
