"""Links between boxes, and the lists of entities that they give."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.run.modes.evaluate import evaluate
from pipeline.run.modes.predict import predict
from pipeline.tasks.kie import geometry
from pipeline.tasks.kie.documents import Span
from pipeline.tasks.kie.joining import join
from tests.helpers import assert_close
from tests.tasks.kie.harness import STILL, batch_of, build, document_of
from tests.tasks.kie.pages import LINKED, linked_config, write_pages
from tests.tasks.kie.test_model import padded_batch, state_of


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("pages"), train=40, val=6, by_character=True)


def joined(texts, spans, links, chances=None):
    document, matrix = document_of(texts), np.zeros((len(texts),) * 2)
    for pair, probability in links.items():
        matrix[pair] = probability
    chains = join([Span(*span) for span in spans], matrix, np.array(chances), document, ["a", "b"])
    return [(own[0].entity, "|".join(map(document.text_of, own)), weakest) for own, weakest in chains]


def test_links_give_the_order_and_never_close_a_ring():
    links = {(2, 0): 0.9, (0, 1): 0.8, (1, 2): 0.7, (1, 3): 0.3}
    assert joined("wxyz", [("a", 0, 3)], links) == [("a", "y|w|x", 0.8), ("a", "z", 1.0)]


def test_in_a_shared_box_the_link_joins_the_spans_of_one_label():
    spans = [("a", 0, 0), ("b", 1, 1), ("a", 2, 2)]
    assert joined(["xy", "z"], spans, {(0, 1): 0.9}) == [("a", "x|z", 0.9), ("b", "y", 1.0)]


def test_linked_spans_take_the_label_that_is_likeliest_for_both():
    chances = [[0.6, 0.4], [0.1, 0.9]]
    assert joined("xy", [("a", 0, 0), ("b", 1, 1)], {(0, 1): 0.9}, chances) == [("b", "x|y", 0.9)]


def test_a_neighbour_is_the_nearest_box_in_the_row_or_the_column():
    extents = np.array([[0, 0, 9, 9], [20, 1, 29, 10], [40, 0, 49, 9], [5, 20, 22, 29], [60, 40, 69, 49.0]])
    assert geometry.neighbours(extents).tolist() == [
        [0, 2, 0, 4],
        [1, 3, 0, 4],
        [2, 0, 0, 0],
        [0, 0, 2, 0],
        [0, 0, 0, 0],
    ]


def test_padding_accumulation_and_tracing_change_no_gradient(pages):
    task = build(pages, **STILL, **LINKED, model__graph_dim=16)
    state = state_of(task)
    whole, _ = pipeline.compute_grads(state, batch_of(task, "train", range(4)))
    assert [name for name, grad in whole.items() if not grad.any()] == []
    parts = [task.collate_fn([task.splits["train"][index]]) for index in range(4)]
    assert_close(pipeline.compute_grads(state, pipeline.MicroBatches(parts))[0], whole, atol=1e-4, rtol=1e-4)
    step, batch = pipeline.jit(pipeline.train_step, backend="fx"), padded_batch(task, range(4))
    assert_close(pipeline.compute_grads(state, batch)[0], whole, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(step(state, batch)[0].params, pipeline.train_step(state, batch)[0].params)
    assert (step.fallback, step.num_graphs) == (None, 1)


def test_a_run_learns_to_list_entities_and_predicts_what_it_is_scored_on(pages, tmp_path):
    config = linked_config(pages, train__steps=100, train__eval_every_epochs=10.0, optim__lr=0.03)
    config.model.update(hidden_dim=16, lstm_dim=16, encoder_layers=0, graph_layers=1)
    config.predict.update(pick_text=True, pictures=1)
    assert pipeline.train(config, tmp_path)["val"]["entity_f1"] > 0.9

    right = gold = 0
    for record in json.loads(predict(config, tmp_path, pages, output=tmp_path / "out").read_text()):
        page = json.loads((pages / "jsons" / record["id"]).read_text())
        words = [segment["words"] for segment in page["document"]]
        blank = {word["id"] for own in words for word in own if word["text"] == " "}
        wanted = [(entity["label"], set(entity["word_idx"]) - blank) for entity in page["label_entities"]]
        for entity in record["entities"]:
            parts = [words[box["index"]][slice(*box["characters"])] for box in entity["boxes"]]
            assert entity["text"] == " ".join("".join(word["text"] for word in one).strip() for one in parts)
            right += (entity["entity"], {word["id"] for part in parts for word in part} - blank) in wanted
        gold += len(wanted)
        totals = [entity for entity in record["entities"] if entity["entity"] == "total"]
        assert {"entity": "total", **record["fields"]["total"]} in totals
        lines = (tmp_path / "out/files" / record["id"]).with_suffix(".txt").read_text().splitlines()
        assert lines == [f"{entity['entity']}\t{entity['text']}" for entity in record["entities"]]
    scores = evaluate(config, tmp_path, data=pages, split="all", output=tmp_path / "eval")["all"]
    assert scores["entity_recall"] == pytest.approx(right / gold)
    with Image.open(next((tmp_path / "out/pictures").iterdir())) as picture:
        colours = picture.crop((0, 0, 600, picture.height)).getcolors(10**6)
    assert sum(count > 500 and len(set(colour)) > 1 for count, colour in colours) >= 4
