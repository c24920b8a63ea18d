"""`BucketSampler`. test_ranks.py has it on real ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aprefetch import BucketSampler, DataLoader


@given(
    st.lists(st.integers(0, 60), min_size=1) | st.lists(st.floats(0, 60), min_size=1),
    st.integers(60, 300) | st.floats(60, 300),
    st.booleans(),
    st.integers(0, 9),
)
def test_each_sample_comes_once_within_the_budget(lengths, budget, shuffle, epoch):
    sampler = BucketSampler(lengths, budget, shuffle=shuffle)
    count = len(sampler)
    sampler.set_epoch(epoch)
    batches = list(sampler)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) * max(lengths[n] for n in batch) <= budget for batch in batches)
    assert len(batches) == count


def test_padding_is_small_and_each_epoch_has_other_batches():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 20_000).astype(int).clip(1, 4000)
    sampler = BucketSampler(lengths, 8000)
    first = set(map(frozenset, sampler))
    sampler.set_epoch(1)
    assert len(first & set(map(frozenset, sampler))) < len(first) / 20
    padded = sum(len(batch) * lengths[batch].max() for batch in sampler)
    assert lengths.sum() / padded > 0.95 and padded > 0.93 * 8000 * len(sampler)


def test_a_loader_resumes_it():
    def make():
        return DataLoader(range(99), batch_sampler=BucketSampler(range(99), 300), collate_fn=list)

    (loader := make()).set_epoch(2)
    whole, batches = list(loader), loader.set_epoch(2) or iter(loader)
    next(batches)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed) == whole[1:] != list(make())[1:]


@pytest.mark.parametrize(
    ("lengths", "budget", "words"),
    [
        ([3, 9], 8, "index 1 has the length 9"),
        ([3, -1], 8, "index 1"),
        ([float("nan")], 8, "index 0"),
        ([], 8, "no lengths"),
        (["a"], 8, "list of numbers"),
        ([1], 0, "above 0"),
        ([1], "8", "a number"),
    ],
)
def test_bad_input(lengths, budget, words):
    with pytest.raises((TypeError, ValueError), match=words):
        BucketSampler(lengths, budget)
