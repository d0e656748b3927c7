"""What `small` adds to the published head: the ensemble, inverses, the gate and mirrored features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline.nn.packing import pack
from pipeline.tasks.sgg.geometry import edge_features
from pipeline.tasks.sgg.inference import with_inverses
from pipeline.tasks.sgg.scenes import make_scene
from pipeline.tasks.sgg.statistics import inverse_shares
from tests.helpers import assert_close
from tests.tasks.sgg.harness import batch_of, build, examples_of, outputs_of

BLIND = {"data__images": "none", "compile": "off"}
ON, UNDER, NEAR, HAS = 1, 2, 3, 4


def test_edge_features_of_a_box_on_a_wider_one():
    [features] = edge_features(torch.tensor([[2.0, 0, 3, 3]]), torch.tensor([[0.0, 3, 7, 6]]))
    gaps = torch.tensor([2, -3, -6, -7, 4, 1, -4, -3]) / 4
    expected = [*(4 * gaps).asinh() / 2, -1 / (1 + 10**0.5), -3 / (1 + 10**0.5), 1, -0.5, -0.5, -0.5]
    assert_close(features, torch.tensor([*expected, -np.log(2), np.log(2)], dtype=torch.float32))


def test_each_member_is_an_mlp_of_its_own(demo_root):
    ensemble = build(demo_root, model__ensemble=3, **BLIND).model.ensemble
    for weight in ensemble.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    features, labels, ends = torch.randn(2, 19), torch.tensor([1, 4, 2]), torch.tensor([[0, 1], [2, 0]])
    for member, logits in enumerate(ensemble(features, labels, ends)):

        def linear(layer, rows, member=member):
            return rows @ layer.weight[member] + layer.bias[member]

        roles = linear(ensemble.roles, ensemble.label_embedding(labels).chunk(3, 1)[member])
        first = (
            ensemble.geometry(features).chunk(3, 1)[member] + roles[ends[:, 0], :8] + roles[ends[:, 1], 8:]
        )
        assert_close(logits, linear(ensemble.classifier, linear(ensemble.hidden, first.relu()).relu()))


def test_the_answer_is_the_mean_of_the_head_and_the_members(demo_root):
    task = build(demo_root, model__ensemble=2, **BLIND)
    batch = batch_of(task, "val")
    answer, logits = outputs_of(task, batch)["probabilities"], task.model(batch)
    assert_close(answer, (logits.predicates.softmax(1) + logits.ensemble.softmax(2).sum(0)).detach() / 3)


def test_rare_predicates_gain_by_their_share(demo_root):
    usual, raised = (build(demo_root, model__rare_share=share, **BLIND) for share in (0.0, 0.2))
    before, after = (outputs_of(task, batch_of(task, "val"))["probabilities"] for task in (usual, raised))
    weighted = before[:, 1:] * (1 + 0.2 / usual.model.statistics.log_prior[1:].exp())
    assert_close(after[:, 1:], F.normalize(weighted, p=1) * (1 - before[:, :1]))


def test_inverses_are_counted_on_pairs_that_are_related_both_ways():
    relations = [[0, 1, ON], [1, 0, UNDER], [1, 2, NEAR], [2, 1, NEAR], [0, 2, HAS], [2, 2, HAS]]
    scene = make_scene(None, 0, "", (9, 9), np.zeros((3, 4)), [1, 1, 1], relations)
    expected = torch.zeros(5, 5)
    expected[ON, UNDER], expected[UNDER, ON], expected[NEAR, NEAR] = 0.75, 0.75, 18 / 21
    assert_close(inverse_shares([scene] * 9, 5), expected)


def test_a_pair_takes_over_what_its_reverse_implies():
    inverses = torch.zeros(5, 5)
    inverses[ON, UNDER], inverses[UNDER, ON], inverses[NEAR, NEAR], inverses[HAS, ON] = 0.9, 0.6, 0.8, 0.7
    # The second image's only pair has no reverse.
    batch = {"objects": pack([2, 2]), "ends": torch.tensor([[0, 1], [3, 2], [1, 0]])}
    given = torch.tensor([[0, 0.5, 0, 0.1, 0.4], [0, 0.5, 0, 0.5, 0], [0.7, 0, 0.1, 0.2, 0]])
    expected = torch.tensor([[0, 0.5, 0, 0.16, 0.4], [0, 0.5, 0, 0.5, 0], [0.7, 0, 0.45, 0.2, 0]])
    assert_close(with_inverses(given, inverses, batch), expected)


def test_the_loss_with_inverses_is_cross_entropy_and_what_the_reverse_implies(demo_root):
    task = build(demo_root, model__inverses=True, **BLIND)
    batch = batch_of(task, "train", [0])
    targets, reverse = torch.zeros(2, len(batch["ends"]), dtype=torch.long)
    targets[:3], reverse[:4] = torch.tensor([ON, NEAR, HAS]), torch.tensor([UNDER, NEAR, 0, ON])
    inverses = task.model.statistics.inverses.zero_()
    inverses[ON, UNDER] = inverses[UNDER, ON] = 0.5
    logits = task.model(batch).predicates
    plain = F.cross_entropy(logits, targets, reduction="none")
    implied = 0.4 * 0.5 * F.cross_entropy(logits[3, 1:], torch.tensor(UNDER - 1))
    loss = task.loss_fn(task.model, batch | {"predicates": targets, "reverse": reverse})["predicate"]
    assert_close(loss, plain.sum() - plain[1] / 2 + implied)


@pytest.mark.parametrize(("protocol", "sees"), [("predcls", False), ("sgcls", True)])
def test_pictures_count_only_once_the_gate_opens(demo_root, protocol, sees):
    task = build(demo_root, model__appearance_gate=True, model__protocol=protocol)
    batch = batch_of(task, "val")
    blank = batch | {"maps": [[level * 0 for level in maps] for maps in batch["maps"]]}

    def differs():
        return not torch.equal(*(outputs_of(task, one)["probabilities"] for one in (batch, blank)))

    assert differs() == sees
    task.model.appearance.union_gate.data += 1
    assert differs()


def test_a_mirrored_visit_pools_the_same_places_from_right_to_left(demo_root):
    assert not any(one.mirrored for one in examples_of(build(demo_root), "train"))
    task = build(demo_root, data__mirror_features=True, compile="off")
    visits = examples_of(task, "train")
    usual, mirrored = (next(one for one in visits if one.mirrored == flag) for flag in (False, True))
    restored = replace(
        mirrored, objects=mirrored.objects._replace(boxes=mirrored.scene.boxes), mirrored=False
    )
    assert not np.array_equal(restored.objects.boxes, mirrored.objects.boxes)
    ours, plain = (task.encode_fn(task.model, task.collate_fn([usual, one])) for one in (mirrored, restored))
    for key, first in (("box_rois", len(usual.objects.boxes)), ("union_rois", len(usual.pairs))):
        assert_close(ours[key], torch.cat([plain[key][:first], plain[key][first:].flip(2)]))
