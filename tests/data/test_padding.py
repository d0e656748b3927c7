from itertools import combinations

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.padding import Buckets, choose_buckets, packed_buckets, pad_alike


def test_pad_alike_zero_pads_every_axis_and_passes_other_leaves():
    first, second = pad_alike(
        [
            {"x": torch.ones(1, 3), "mask": (torch.tensor([True]),), "name": "a"},
            {"x": torch.ones(2, 2), "mask": (torch.tensor([True, True]),), "name": "b"},
        ]
    )
    assert first["x"].tolist() == [[1, 1, 1], [0, 0, 0]]
    assert second["x"].tolist() == [[1, 1, 0], [1, 1, 0]]
    assert first["mask"][0].tolist() == [True, False]
    assert (first["name"], second["name"]) == ("a", "b")


def test_a_batch_takes_the_smallest_shape_that_holds_every_axis():
    ladder = Buckets(((8, 16), (16, 64)))
    assert [ladder.fit(8, 16), ladder.fit(9, 1), ladder.fit(1, 65)] == [(8, 16), (16, 64), (24, 96)]


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.integers(1, 3))
def test_chosen_buckets_waste_as_little_as_any_could(sizes, count):
    def padded(rooms):
        return sum(min(room for room in rooms if room >= size) for size in sizes)

    ladder = choose_buckets(np.array(sizes)[:, None], count, multiple=1)
    best = min(padded([*rooms, max(sizes)]) for rooms in combinations(sizes * 2, count - 1))
    assert len(ladder.shapes) <= count
    assert sum(ladder.fit(size)[0] for size in sizes) == best


def test_a_few_buckets_hold_random_packed_batches_with_little_padding():
    rng = np.random.default_rng(0)
    objects = rng.integers(2, 12, 500)
    sizes = np.column_stack([objects, objects * (objects - 1)])
    ladder = packed_buckets(sizes, batch_size=16, count=3)
    totals = [sizes[rng.choice(500, 16, replace=False)].sum(0) for _ in range(300)]
    shapes = [ladder.fit(*total) for total in totals]
    assert set(shapes) <= set(ladder.shapes)
    assert np.sum(totals, 0)[1] / np.sum(shapes, 0)[1] > 0.8
