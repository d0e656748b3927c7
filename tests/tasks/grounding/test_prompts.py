"""Prompts, views and the batches made of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.data.tokenizers import word_tokenizer
from pipeline.tasks.grounding import anchors as atss
from pipeline.tasks.grounding.prompts import UNSCORED, Prompter
from pipeline.tasks.grounding.samples import Box, make_sample
from pipeline.tasks.grounding.views import Augmentation, Sizing, View, choose_canvases
from pipeline.tasks.grounding.wording import Wording, split_caption
from tests.tasks.grounding.harness import batch_of, build, examples_of, noted
from tests.tasks.grounding.writers import edit_json

seeded = settings(max_examples=40, derandomize=True, deadline=None)
NAMES = [" ".join([f"thing{n}"] + ["big"] * (n % 3)) for n in range(1200)]


@pytest.fixture(scope="module")
def prompter():
    return Prompter(word_tokenizer([*NAMES, "."], wraps=True), [Wording("", name, "") for name in NAMES], 256)


def holding(labels):
    sample = make_sample(Path(), 0, "", boxes=[Box((0, 0, 9, 9), label) for label in labels])
    return replace(sample, classes=tuple(range(len(NAMES))))


def said(prompter, prompt):
    return [prompter.tokenizer.decode(prompt.tokens[row].tolist()) for row in prompt.positive]


def test_a_long_class_list_is_asked_for_whole_in_full_chunks(prompter):
    chunks = prompter.for_evaluation(holding([]))
    assert [name for chunk in chunks for name in said(prompter, chunk)] == NAMES
    assert all(248 < len(chunk.tokens) <= 256 for chunk in chunks[:-1])


@seeded
@given(st.lists(st.integers(0, 1199), max_size=150), st.integers(0, 2**31))
def test_a_training_prompt_fits_and_puts_present_classes_first(prompter, labels, seed):
    np.random.seed(seed)
    prompt = prompter.for_training(holding(labels), max_negatives=85, class_dropout=0.0)
    asked, present = set(prompt.labels.tolist()), set(labels)
    assert said(prompter, prompt) == [NAMES[label] for label in prompt.labels]
    assert len(prompt.tokens) <= 256
    assert present <= asked or asked <= present
    assert len(asked - present) <= 85
    green = {NAMES[label] for label in asked & present}
    assert (prompt.greenlight == 1).sum() == sum(len(name.split()) for name in green)


def test_training_prompts_vary(prompter):
    np.random.seed(0)
    drawn = [prompter.for_training(holding([3, 7]), 5, 0.25).labels.tolist() for _ in range(200)]
    assert np.mean([3 in labels for labels in drawn]) == pytest.approx(0.75, abs=0.1)
    assert {labels.index(3) < labels.index(7) for labels in drawn if {3, 7} <= set(labels)} == {True, False}
    assert {len(set(labels) - {3, 7}) for labels in drawn} == set(range(6))


def test_corruption_follows_the_greenlight_map(prompter):
    np.random.seed(0)
    clean = prompter.class_prompt(range(60), present=range(30))
    drawn = [prompter.corrupted(clean) for _ in range(200)]
    tokens, originals = np.array([p.tokens for p in drawn]), np.array([p.originals for p in drawn])
    scored, green = originals != UNSCORED, clean.greenlight
    assert (tokens == clean.tokens)[:, green == -1].all()
    assert (tokens != clean.tokens)[:, green == 0].mean() == pytest.approx(0.135, abs=0.01)
    assert not scored[:, green < 1].any()
    assert scored[:, green == 1].mean() == pytest.approx(0.15, abs=0.01)
    assert (originals == clean.tokens)[scored].all()
    assert (tokens[scored] == prompter.tokenizer.mask_token_id).mean() == pytest.approx(0.8, abs=0.03)


def test_only_the_name_of_a_described_class_is_positive(coco):
    task = build(
        coco, data__class_prompts='[{"prefix": "a small", "name": "kitten", "suffix": ", asleep"}, "lamp"]'
    )
    [prompt] = task.splits["val"][0].questions
    assert prompt.text == "a small kitten, asleep. lamp"
    assert [np.flatnonzero(row).tolist() for row in prompt.positive] == [[3], [7]]


@pytest.mark.parametrize(
    ("written", "phrases"),
    [
        (
            "A red circle next to the 3.5 inch drive-in sign, and dogs.",
            ["red circle", "3.5 inch drive-in sign", "dogs"],
        ),
        ("[a man] riding [ a horse ]", ["a man", "a horse"]),
    ],
)
def test_the_phrases_of_a_free_caption(written, phrases):
    caption, found = split_caption(written)
    assert [caption[start:end] for [(start, end)] in found] == phrases


@pytest.mark.parametrize("written", ["a [cat", "the, and", "[ ]", "caf\udce9"])
def test_a_caption_without_phrases_is_refused(written):
    with pytest.raises(InputError, match=r"config\.predict\.caption"):
        split_caption(written)


def test_a_phrase_lost_to_truncation_is_counted_and_not_trained_on(mdetr):
    task = build(mdetr, data__max_tokens=6)
    assert ": 2 (e.g. a.png, b.png)" in noted(task, "Phrases of train that lie beyond")
    batch = batch_of(task, examples_of(task, "train"))
    assert batch["box_counts"].tolist() == [[3, 0, 1], [1, 0, 1], [0, 0, 0]]
    assert (batch["phrase"] > 0).any(1).tolist() == [True, False, False]


def test_a_box_with_no_anchor_is_counted(coco):
    edit_json(coco / "train/_annotations.coco.json", lambda d: d["annotations"][3].update(bbox=[5, 5, 2, 2]))
    task = build(coco, data__min_zoom=1.0, data__max_zoom=1.0, data__class_dropout=0.0)
    assert noted(task, "Boxes with no anchor, of 4 ").endswith(": 1 (e.g. b.png)")
    assert batch_of(task, examples_of(task, "train"))["box_counts"][:, 1].tolist() == [0, 1, 0]


@pytest.mark.parametrize("levels", [2, 3, 5])
def test_a_box_of_any_size_gets_anchors_on_few_levels_too(levels):
    grid = atss.Grid(levels, 6.0)
    for side in range(12, 250, 4):
        box = torch.tensor([[2.0, 3.0, 2 + side, 3 + side]])
        assert (atss.assign(box, grid.anchors(256, 256), grid.counts(256, 256)) == 0).any(), side


@seeded
@given(
    st.floats(0.5, 2), st.floats(0, 1), st.floats(0, 1), st.booleans(), st.sampled_from([(96, 64), (64, 64)])
)
def test_boxes_move_with_their_pixels(zoom, x, y, mirrored, canvas):
    image = Image.new("RGB", (90, 60))
    image.paste("white", (20, 20, 50, 36))
    view = View.of(image.size, canvas, Sizing(64, 128), Augmentation(zoom, (x, y), mirrored))
    [box], [visible] = view.move(np.array([[20, 20, 50, 36]], np.float32))
    painted = view.paint(image).convert("L").point(lambda value: 255 * (value > 150)).getbbox()
    if visible:
        assert box.tolist() == pytest.approx(painted, abs=1)
    else:
        assert (
            painted is None or np.prod(np.subtract(painted[2:], painted[:2])) < 0.4 * 30 * 16 * zoom**2 * 1.2
        )


def test_a_prompt_that_names_a_side_is_not_mirrored(coco):
    def mirrored(**changes):
        train = build(coco, data__class_dropout=0.0, **changes).splits["train"]
        return {train[0].augmentation.mirrored for _ in range(30)}

    assert (mirrored(), mirrored(data__class_prompts='{"cat": "left cat"}')) == ({True, False}, {False})


def test_canvases_follow_the_common_shapes():
    sizes = [(640, 480)] * 60 + [(480, 640)] * 30 + [(640, 470)] * 9 + [(500, 500)]
    canvases, places = choose_canvases(sizes, Sizing(480, 800), count=3)
    assert canvases == [(480, 640), (640, 480)]
    assert places[:99] == [1] * 60 + [0] * 30 + [1] * 9
