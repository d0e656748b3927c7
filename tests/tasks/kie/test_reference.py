"""Against outputs of the original PICK code. docs/kie.md lists the differences that are meant."""

import json
import math

import numpy as np
import pytest
import torch

from pipeline.data.padding import pad_to
from pipeline.data.records import Tally
from pipeline.nn.crf import CRF
from pipeline.tasks.kie import geometry, metrics
from pipeline.tasks.kie.box_files import read_box_file
from pipeline.tasks.kie.documents import Document, cut_texts, in_reading_order
from pipeline.tasks.kie.graph import Graph
from pipeline.tasks.kie.tagging import TAGGINGS, Tagger
from pipeline.tasks.kie.tags import iob_constraints, spans_of, tag_names

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "expected" / "kie.json").read_text())


@pytest.fixture(scope="module")
def entities(expected):
    return [tag[2:] for tag in expected["tags"] if tag.startswith("B-")]


def assert_matches(actual, wanted):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), wanted, rtol=1e-4, atol=1e-5)


def read(path, keys=None):
    boxes = read_box_file(path, "pick", Tally()).boxes(True, Tally())
    return in_reading_order(Document(path.stem, path, boxes, None, keys), "centre")


def file_indices(document):
    lines = document.path.read_text().splitlines()
    return [int(lines[box.place].split(",")[0]) for box in document.boxes]


def test_tag_order(expected, entities):
    assert [*tag_names(entities), "<pad>", "<unk>"] == expected["tags"]


def test_crf(expected, entities):
    for case in expected["crf"]["cases"]:
        crf, mask = CRF(case["num_tags"]), torch.tensor(case["mask"]).bool()
        crf.load_state_dict({name: torch.tensor(case[name]) for name in crf.state_dict()})
        emissions = torch.tensor(case["emissions"], requires_grad=True)
        loss = crf(emissions, torch.tensor(case["gold"]), mask)
        loss.sum().backward()
        assert_matches(loss, case["nll"])
        assert_matches(crf.transitions.grad, case["grad_transitions"])
        if "grad_emissions" in case:
            assert_matches(emissions.grad, case["grad_emissions"])
        for name, constraints in {"viterbi": (), "bio_viterbi": iob_constraints(len(entities))}.items():
            if f"{name}_paths" in case:
                paths, scores = crf.decode(emissions, mask, *constraints)
                assert [path[real].tolist() for path, real in zip(paths, mask, strict=True)] == case[
                    f"{name}_paths"
                ]
                assert_matches(scores, case[f"{name}_scores"])


def graph_of(case):
    width, learning_width = np.shape(case["P"])
    sizes = {"edge_width": width, "learning_width": learning_width, "layers": len(case["layers"])}
    graph = Graph(width, relations=len(case["W_r"]), eta=case["eta"], gamma=case["gamma"], **sizes)
    weights = {
        "learning.project.weight": case["P"],
        "learning.weight": case["w"],
        "relation.weight": case["W_r"],
    }
    names = {
        "own.weight": "W_i",
        "other.weight": "W_j",
        "bias": "b",
        "node.weight": "W_n",
        "edge.weight": "W_a",
    }
    for index, layer in enumerate(case["layers"]):
        weights |= {f"layers.{index}.{ours}": layer[theirs] for ours, theirs in names.items()}
    graph.load_state_dict({name: torch.tensor(weights[name]).t() for name in graph.state_dict()})
    return graph


def test_graph_in_a_padded_batch_gives_what_each_document_gives_alone(expected):
    for case in expected["graph"]["cases"]:
        graph, documents = graph_of(case), case["documents"]
        counts = torch.tensor([len(document["x"]) for document in documents])
        room = int(counts.max()) + 1
        nodes = torch.stack([pad_to(torch.tensor(d["x"]), (room,), 9.0) for d in documents]).requires_grad_()
        relations = torch.stack([pad_to(torch.tensor(d["relation"]), (room, room), 9.0) for d in documents])
        mask = torch.arange(room) < counts[:, None]
        (new_nodes, loss), (adjacency, _) = graph(nodes, relations, mask), graph.learning(nodes, mask)
        loss.sum().backward()
        assert not nodes.grad[~mask].any()
        for row, (document, count) in enumerate(zip(documents, counts, strict=True)):
            assert_matches(adjacency[row, :count, :count], document["adjacency"])
            assert_matches(loss[row], document["gl_loss"])
            assert_matches(nodes.grad[row, :count], document["grad_gl_loss_x"])
            assert_matches(new_nodes[row, :count], document["nodes_out"])


def test_relation_features(expected, shared):
    case = expected["relation_features"]
    document = read(shared / case["document"])
    assert file_indices(document) == case["file_indices"]
    assert [list(box.corners) for box in document.boxes] == case["boxes"]
    assert [box.text for box in document.boxes] == case["transcripts"]
    lengths = np.diff(document.starts)
    assert_matches(geometry.raw_relations(document.extents, lengths), case["upright_raw"])

    ours = geometry.pick_relations(document.extents, lengths, (case["image_width"], case["image_height"]))
    theirs = np.array(case["upright_normalised"])
    assert_matches(ours[..., :2], theirs[..., :2])
    # The reference only shifts the ratios, by a slip of brackets; scaling its values corrects that.
    ratios = theirs[..., 2:]
    assert_matches(ours[..., 2:], (ratios - ratios.min((0, 1))) / np.ptp(ratios, axis=(0, 1)))


@pytest.mark.parametrize("tagging", TAGGINGS)
def test_tagging_with_the_references_settings(expected, shared, entities, tagging):
    for case in expected["tagging"]["cases"]:
        whole = read(shared / case["document"], case["entities"])
        assert file_indices(whole) == case["file_indices"]
        assert [box.text for box in whole.boxes] == case["transcripts"]
        assert [box.type for box in whole.boxes] == case["box_types"]
        kept = Document(whole.id, whole.path, whole.boxes[:70], None, whole.keys)
        document = cut_texts(Tagger(entities, tagging, "pick", ["address"]).tag(kept), 50)
        text = "".join(box.text for box in document.boxes)
        assert len(text) == case["length"]
        assert [[*span, text[span.first : span.last + 1]] for span in document.spans] == case["spans"][
            tagging
        ]


def test_span_metrics(expected, entities):
    for case in expected["span_metrics"]["cases"]:
        spans = {
            side: [spans_of(map(expected["tags"].index, tags), entities) for tags in case[side]]
            for side in ("gold", "predicted")
        }
        for side, documents in spans.items():
            assert [[list(span) for span in own] for own in documents] == case[f"{side}_spans"], case["name"]
        counts = sum(metrics.count_matches(*pair, entities) for pair in zip(*spans.values(), strict=True))
        scores = metrics.summarize_fn({"spans": counts, "strings": 0 * counts}, entities=entities).metrics
        wanted = {
            f"{row}-{name}": value for row, own in case["metrics"].items() for name, value in own.items()
        }
        assert {name: value for name, value in scores.items() if not math.isnan(value)} == pytest.approx(
            wanted
        )
