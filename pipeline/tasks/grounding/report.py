"""What the model's limits cost the data: phrases beyond the last token, and boxes too small for an anchor."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from pipeline.core.errors import InputError
from pipeline.data.records import Tally
from pipeline.tasks.grounding.anchors import Grid, assign
from pipeline.tasks.grounding.examples import inclusive
from pipeline.tasks.grounding.prompts import Prompter
from pipeline.tasks.grounding.samples import Sample
from pipeline.tasks.grounding.views import Sizing

_SURVEYED = 200


def text_notes(splits: Mapping[str, Sequence[Sample]], prompter: Prompter) -> tuple[list[str], int]:
    """The notes, and the most tokens that a training prompt can have."""
    tally, longest, limit = Tally(), 0, f"config.data.max_tokens={prompter.max_tokens}"
    said = Counter("".join(wording).strip().casefold() for wording in prompter.classes)
    for words, count in said.items():
        tally.add("Classes that share their wording (config.data.class_prompts)", words, count * (count > 1))
    for name, samples in splits.items():
        class_lists = {sample.classes: sample for sample in samples if not sample.caption}
        for sample in [*class_lists.values(), *(sample for sample in samples if sample.caption)]:
            prompts = prompter.for_evaluation(sample)
            if name == "train" and sample.caption:
                prompts = [prompter.encode(sample.caption, sample.phrases)]
            if name == "train":
                longest = max(longest, len(prompts[0].tokens), prompter.class_tokens(sample.classes))
            elif len(prompts) > 1:
                tally.add(f"Prompts that the classes of {name} take under {limit}", count=len(prompts))
            lost = sum(int((~prompt.positive.any(1)).sum()) for prompt in prompts)
            if lost and name == "predict" and lost == len(sample.queries) and not len(sample.boxes):
                raise InputError(f"No phrase of the caption {sample.caption!r:.80} lies within {limit}.")
            fate = "not trained on" if name == "train" else "never found"
            tally.add(f"Phrases of {name} that lie beyond {limit} or on no token, {fate}", sample.name, lost)
    for sample in splits.get("train", ()):
        crowded = not sample.caption and prompter.class_tokens(np.unique(sample.labels)) > prompter.max_tokens
        tally.add(
            f"Training images whose classes exceed {limit}; a visit asks for some", sample.name, int(crowded)
        )
    return tally.lines(), min(longest, prompter.max_tokens)


def anchor_notes(samples: Sequence[Sample], sizing: Sizing, grid: Grid, *, thorough: bool) -> list[str]:
    """Counts the boxes that get no anchor before augmentation: in all samples, or in a spread of them."""
    surveyed = samples if thorough else samples[:: -(-len(samples) // _SURVEYED)]
    tally, total = Tally(), sum(int(sample.trainable.sum()) for sample in surveyed)
    what = f"Boxes with no anchor, of {total:,} in {len(surveyed):,} training examples looked at"
    for sample in surveyed:
        width, height = sizing.canvas(sample.size)
        boxes = inclusive(sample.boxes[sample.trainable] * np.float32(sizing.scale(sample.size)))
        matched = assign(boxes, grid.anchors(height, width), grid.counts(height, width))
        tally.add(what, sample.name, len(boxes) - len(torch.unique(matched[matched >= 0])))
    return tally.lines()


def word_notes(splits: Mapping[str, Sequence[Sample]], prompter: Prompter) -> list[str]:
    """The words that an encoder from scratch has never seen."""
    captions = dict.fromkeys(
        s.caption for name in splits if name != "train" for s in splits[name] if s.caption
    )
    tally = Tally()
    for text in [*map("".join, prompter.classes), *captions]:
        prompt = prompter.encode(text, [])
        for start, end in prompt.offsets[prompt.tokens == prompter.tokenizer.unk_token_id].tolist():
            tally.add("Words that the text encoder was not trained on", text[start:end])
    return tally.lines()
