from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.tasks.sgg.examples import Sampling, SceneDataset, mirror_table, training_example, training_size
from pipeline.tasks.sgg.scenes import make_detections, make_scene


def scene_of(count, relations):
    """Boxes in a row; only neighbours overlap."""
    boxes = [[10 * i, 0, 10 * i + 12, 12] for i in range(count)]
    return make_scene(None, 0, "", (999, 99), boxes, np.arange(count) + 1, relations)


def triplets_of(example):
    return [tuple(row) for row in np.column_stack([example.pairs, example.predicates]).tolist()]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(1, 3)), max_size=25),
    st.integers(4, 40),
)
def test_sampled_pairs_keep_to_their_quotas_and_their_labels(relations, limit):
    np.random.seed(0)
    scene, sampling = scene_of(6, relations), Sampling(pairs_per_image=limit)
    example = training_example(scene, sampling)
    triplets = triplets_of(example)
    related = {(s, o) for s, o, _ in relations if s != o}
    positives = min(len(related), limit // 4)
    assert sum(p > 0 for *_, p in triplets) == positives
    assert len({t[:2] for t in triplets}) == len(triplets) == min(limit, positives + 30 - len(related))
    assert len(triplets) <= training_size(scene, sampling)[1]
    for (s, o, p), either, back in zip(triplets, example.related, example.reverse_predicates, strict=True):
        assert s != o
        assert (s, o, p) in relations if p else (s, o) not in related
        assert (o, s, back) in relations if back else (o, s) not in related
        assert either == ((s, o) in related or (o, s) in related)


def plain_visit(scene, limit, twins):
    """The draws of a visit, in the order that released runs made them."""
    triplets = [row for row in scene.relations.tolist() if row[0] != row[1]]
    np.random.shuffle(triplets)
    targets = {(s, o): p for s, o, p in reversed(triplets)}
    related = sorted(targets)
    unrelated = [pair for pair in permutations(range(len(scene.boxes)), 2) if pair not in targets]
    np.random.shuffle(related)
    np.random.shuffle(unrelated)
    visit = [(*pair, targets.get(pair, 0)) for pair in (related[: limit // 4] + unrelated)[:limit]]
    boxes = (scene.boxes + 12 * np.random.normal(0, 0.3, scene.boxes.shape).clip(-0.45, 0.45)).astype("f")
    if np.random.rand() < 0.5 and all(twins[p] >= 0 for *_, p in visit):
        boxes[:, [0, 2]] = 998 - boxes[:, [2, 0]]
        visit = [(s, o, twins[p]) for s, o, p in visit]
    return visit, boxes.tolist()


@pytest.mark.parametrize("limit", [8, 40])
def test_a_seed_gives_the_visit_that_plain_lists_give(limit):
    twins = np.array([0, 2, 1, 3, -1])
    sampling = Sampling(pairs_per_image=limit, box_jitter=0.3, mirrored_predicates=twins)
    for seed in range(50):
        scene = scene_of(6, np.random.default_rng(seed).integers((0, 0, 1), (6, 6, 5), (seed % 12, 3)))
        np.random.seed(seed)
        example = training_example(scene, sampling)
        np.random.seed(seed)
        assert (triplets_of(example), example.objects.boxes.tolist()) == plain_visit(scene, limit, twins)


def test_a_mirrored_visit_trades_left_for_right_and_needs_a_twin_for_each_predicate():
    table = mirror_table(["background", "to the Left of", "to_the_right_of", "bright", "left behind"])
    assert table.tolist() == [0, 2, 1, 3, -1]

    def visits(predicate):
        np.random.seed(0)
        scene, sampling = scene_of(2, [[0, 1, predicate]]), Sampling(mirrored_predicates=table)
        examples = [training_example(scene, sampling) for _ in range(20)]
        return {(example.predicates[0], *example.objects.boxes[0]) for example in examples}

    assert visits(1) == {(1, 0, 0, 12, 12), (2, 986, 0, 998, 12)}
    assert visits(4) == {(4, 0, 0, 12, 12)}


def test_a_pair_with_several_predicates_gets_each_in_turn():
    np.random.seed(0)
    scene = scene_of(2, [[0, 1, 1], [0, 1, 2]])
    assert {triplets_of(training_example(scene, Sampling()))[0] for _ in range(30)} == {(0, 1, 1), (0, 1, 2)}


def test_detections_stand_in_for_true_boxes_of_their_label():
    np.random.seed(0)
    scene = scene_of(3, [[0, 2, 1]])
    copies = [0, 0, 2, 2, 2]  # The last has the wrong label.
    scene = replace(scene, detections=make_detections(scene.boxes[copies] + 1, [1, 1, 3, 3, 2], [0.5] * 5))
    fitting = {(s, o) for s in (0, 3, 4) for o in (2, 5, 6)}
    seen = set()
    for _ in range(30):
        triplets = triplets_of(training_example(scene, Sampling()))
        assert sum(p for *_, p in triplets) == 4
        assert all(((s, o) in fitting) == bool(p) for s, o, p in triplets)
        seen |= {(s, o) for s, o, p in triplets if p}
    assert seen == fitting


def test_only_detections_have_to_overlap():
    scene = scene_of(3, [])
    detected = replace(scene, detections=make_detections(scene.boxes, scene.labels, [1, 1, 1]))
    dataset = SceneDataset([scene, detected], "val", Sampling(overlap_only=True))
    assert len(dataset[0].pairs) == 6
    assert dataset[1].pairs.tolist() == [[0, 1], [1, 0], [1, 2], [2, 1]]
