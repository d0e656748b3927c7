from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.order import Order


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 2**40))
def test_every_pass_holds_every_example_once(count, batch_size, seed):
    order = Order(count, batch_size, seed)
    batches = [order.batch(number) for number in range(-(-3 * count // batch_size))]
    assert {len(batch) for batch in batches} == {batch_size}
    stream = [index for batch in batches for index in batch]
    for start in range(0, 3 * count, count):
        assert sorted(stream[start : start + count]) == list(range(count))
    assert Order(count, batch_size, seed).batch(len(batches) - 1) == batches[-1]


def test_passes_and_seeds_are_shuffled_differently():
    batches = [Order(50, 50, seed).batch(number) for seed in (0, 1) for number in (0, 1)]
    assert len(set(map(tuple, batches))) == 4


def test_sizes_regroup_the_same_examples_with_less_padding():
    sizes = np.random.RandomState(0).randint(1, 100, 512)
    plain, grouped = ([Order(512, 8, 0, s).batch(number) for number in range(128)] for s in (None, sizes))
    assert Counter(np.ravel(grouped)) == Counter(np.ravel(plain))
    longest = sizes[np.array(grouped)].max(1)
    assert longest.mean() < 1.1 * sizes.mean() < 0.7 * sizes[np.array(plain)].max(1).mean()
    assert longest[:32].tolist() != sorted(longest[:32])
