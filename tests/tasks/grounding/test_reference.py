"""Against outputs of DesCo's own functions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from ml_collections import ConfigDict

from pipeline.run.loop.monitor import Monitor
from pipeline.tasks.grounding import anchors as atss
from pipeline.tasks.grounding import inference, loss, metrics, prompts, wording
from pipeline.tasks.grounding.batches import anchor_targets
from pipeline.tasks.grounding.examples import Targets
from pipeline.tasks.grounding.model import Outputs
from pipeline.tasks.grounding.samples import Box, make_sample

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "expected/grounding.json").read_text())


@pytest.fixture(scope="module")
def layout(expected):
    """(grid, height, width)"""
    about = expected["anchors"]
    grid = atss.Grid(len(about["strides"]), about["sizes"][0] / about["strides"][0])
    return grid, about["height"], about["width"]


def close(actual, wanted, atol=1e-4):
    actual = np.asarray(actual.detach() if isinstance(actual, torch.Tensor) else actual)
    np.testing.assert_allclose(actual, np.reshape(wanted, actual.shape), rtol=1e-4, atol=atol)


def columns(positive):
    return [np.flatnonzero(row).tolist() for row in positive]


def marked(rows, length):
    return (
        torch.tensor([[token in row for token in range(length)] for row in rows]).bool().reshape(-1, length)
    )


def test_positive_and_greenlight_maps(expected):
    for case in expected["positive_map"]["cases"]:
        offsets = np.array(case["token_offsets"])
        positive = prompts.positive_map(offsets, case["tokens_positive"])
        assert columns(positive) == case["positive_tokens"], case["note"]
        close(positive.max(1) / (positive.sum(1) + 1e-6), case["normalised_value"])
        assert columns(prompts.positive_map(offsets, [case["greenlight_spans"]])) == [
            case["greenlight_tokens"]
        ]


def test_class_prompt(expected):
    case = expected["prompt"]
    assert case["separator"] == wording.SEPARATOR
    assert list(map(wording.clean_name, case["names"])) == case["cleaned"]
    caption, spans = wording.join_classes([wording.Wording("", name, "") for name in case["cleaned"]])
    assert (caption, list(map(list, spans))) == (case["caption"], case["spans"])


@pytest.mark.slow
def test_tokens_of_the_real_tokenizer(expected):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    for case in expected["positive_map"]["cases"]:
        prompt = prompts.Prompter(tokenizer, [], case["max_length"]).encode(
            case["caption"], case["tokens_positive"]
        )
        assert prompt.tokens.tolist() == case["input_ids"]
        assert prompt.offsets.tolist() == case["token_offsets"]
        assert columns(prompt.positive) == case["positive_tokens"]
    case = expected["prompt"]
    classes = wording.wordings(list(enumerate(case["names"])), {})
    prompt = prompts.Prompter(tokenizer, classes, 256).class_prompt(range(len(classes)), present=[0])
    assert columns(prompt.positive) == case["positive_tokens"]
    assert columns([prompt.greenlight == 1]) == case["positive_tokens"][:1]


def test_anchors(expected, layout):
    grid, *size = layout
    assert grid.strides == expected["anchors"]["strides"]
    assert list(map(list, grid.shapes(*size))) == expected["anchors"]["grids"]
    close(grid.anchors(*size), expected["anchors"]["boxes"])


def test_atss(expected, layout):
    grid, *size = layout
    anchors = grid.anchors(*size)
    for image in expected["atss"]["images"]:
        boxes = torch.tensor(image["boxes"]).reshape(-1, 4)
        matched = atss.assign(boxes, anchors, grid.counts(*size))
        found = (matched >= 0).nonzero()[:, 0]
        assert (found.tolist(), matched[found].tolist()) == (image["positive_anchors"], image["matched_box"])
        close(atss.centerness(anchors[found], boxes[matched[found]]), image["centerness_targets"])
        # The loss compares boxes, so nothing is encoded: the reference's targets must decode to the boxes.
        deltas = torch.tensor(image["regression_targets"]).reshape(-1, 4)
        close(atss.decode(deltas, anchors[found]), boxes[matched[found]].numpy(), atol=1e-2)


def test_the_whole_loss_and_its_gradients(expected, layout):
    (grid, height, width), case = layout, expected["loss"]
    length, rows = len(case["text_mask"][0]), []
    for image, tokens in zip(expected["atss"]["images"], case["box_tokens"], strict=True):
        targets = Targets(torch.tensor(image["boxes"]).reshape(-1, 4), torch.arange(len(tokens)), 0)
        rows.append(anchor_targets(targets, marked(tokens, length), grid, (width, height)))
    for result in case["results"]:
        chosen = result["images"]
        stack = torch.nn.utils.rnn.pad_sequence
        batch = {key: stack([rows[i][key] for i in chosen], batch_first=True) for key in rows[0]}
        batch["token_mask"] = torch.tensor(case["text_mask"])[chosen].bool()
        keys = ("token_logits", "box_deltas", "centerness_logits")
        inputs = {key: torch.tensor(case[key])[chosen].requires_grad_() for key in keys}
        sums, counts = loss.detection_losses(Outputs(*inputs.values(), None), batch), loss.count_fn(batch)
        terms = torch.stack([sums[name] / (counts[name] or 1) for name in ("token", "box", "centerness")])
        close(terms, [result["token"], result["giou_times_2"], result["centerness"]])
        close(terms.sum(), result["total"])
        terms.sum().backward()
        close([inputs[key].grad.norm() for key in keys], [result["grad_l2_norm"][key] for key in keys])


def test_token_focal_loss(expected):
    case = expected["token_focal"]
    values = loss.focal_loss(torch.tensor(case["logits"]), torch.tensor(case["targets"]).bool())
    close(values, case["elementwise"])
    close((values * torch.tensor(case["text_mask"])[:, None]).sum(), case["masked_sum"])


def test_giou(expected):
    case = {key: torch.tensor(value) for key, value in expected["giou"].items() if key != "about"}
    decoded = atss.decode(case["deltas"], case["anchors"])
    close(decoded, case["decoded"].numpy(), atol=1e-2)
    close(atss.decode(case["encoded_targets"], case["anchors"]), case["targets"].numpy(), atol=1e-2)
    close(loss.giou_loss(decoded, case["targets"]), case["loss"].numpy())


def test_post_processing(expected, layout):
    (grid, height, width), case = layout, expected["postprocess"]
    inputs = [
        torch.tensor(expected["loss"][key][0]) for key in ("token_logits", "box_deltas", "centerness_logits")
    ]
    found = inference.candidates(
        Outputs(*inputs, None),
        marked(case["label_tokens"].values(), inputs[0].shape[1]),
        grid.anchors(height, width),
        grid.counts(height, width),
        (width, height),
        case["threshold"],
        case["top_n_per_level"],
    )
    found = found.take(found.scores.argsort(descending=True))
    close(found.scores, case["before_nms"]["scores"])
    close(found.boxes, case["before_nms"]["boxes"], atol=1e-2)
    assert [int(list(case["label_tokens"])[row]) for row in found.labels] == case["before_nms"]["labels"]
    assert inference.suppress(found, 0.6).tolist() == case["after_nms"]


def test_class_agnostic_recall(expected):
    case = expected["proposal_recall"]
    for limit, wanted in case["AR"].items():
        hits, total = 0, 0
        for image in case["images"]:
            boxes = [
                Box(np.add(a["bbox"], [0, 0, *a["bbox"][:2]]), 0)
                for a in image["annotations"]
                if not a["iscrowd"]
            ]
            truth = make_sample(Path(), 0, "", boxes=boxes).boxes
            ranked = np.reshape(image["boxes"], (-1, 4))[np.argsort(image["scores"])[::-1]] + [0, 0, 1, 1]
            hits, total = hits + metrics.proposal_hits(ranked[: int(limit)], truth), total + len(truth)
        close(hits.mean() / total, wanted)


def test_phrase_recall(expected):
    case = expected["phrase_recall"]
    ranks = np.array(
        [
            metrics.first_hit(np.reshape(p["ranked_boxes"], (-1, 4)), np.array(p["targets"]))
            for p in case["phrases"]
        ]
    )
    for k, wanted in case["recall"].items():
        close((ranks < (np.inf if k == "-1" else int(k))).mean(), wanted)


def test_plateau(expected):
    case, monitor, rates = expected["plateau"], Monitor(), []
    settings = {
        "gamma": case["gamma"],
        "plateau_patience": case["patience"],
        "floor": case["min_lr"] / case["base_lr"],
    }
    for metric in case["metrics"]:
        monitor.count(metric, ConfigDict({"schedule": "plateau", "plateau_threshold": 1e-4, **settings}))
        rates.append(case["base_lr"] * monitor.lr_scale)
    assert rates == pytest.approx(case["lr"])
