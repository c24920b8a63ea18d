"""`Shards`, `chunk_tokens` and `mix`, alone and under PyTorch's and torchdata's loaders."""

import asyncio
import copy
import io
import pickle
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from aprefetch import DataLoader, Shards, chunk_tokens, mix
from aprefetch._data.seat import Seat

from ..loader.datasets import Sharded, Stateful
from .shards import Faults, cut, documents, flat, read, read_async

SIZES = st.lists(st.integers(0, 9), min_size=1, max_size=7)


def plain(samples):
    return [each.tolist() if torch.is_tensor(each) else each for each in samples]


@settings(max_examples=200)
@given(SIZES, st.lists(st.integers(1, 4), min_size=1, max_size=5), st.sampled_from([0, 1, 4, 99]))
def test_each_sample_reaches_one_worker_of_one_rank(sizes, workers, shuffle):
    shards = Shards(cut(sizes), read, shuffle=shuffle)
    seats = [Seat(3, r, len(workers), w, n) for r, n in enumerate(workers) for w in range(n)]
    got = [sample for seat in seats for sample in shards.__aprefetch_open__(seat, None)]
    assert sorted(got) == list(range(sum(sizes)))


def nestings(read_documents):
    shards = st.builds(
        lambda sizes, shuffle: lambda: Shards(cut(sizes), read_documents, shuffle=shuffle),
        SIZES,
        st.sampled_from([0, 1, 3, 50]),
    )
    leaves = shards | st.sampled_from([lambda: [[1, 2, 3], [], [4] * 11], lambda: Lists(9)])

    def nest(inner):
        chunks = st.builds(lambda x, n: lambda: chunk_tokens(x(), n), inner, st.integers(1, 9))
        mixes = st.lists(inner, min_size=1, max_size=3).map(
            lambda xs: lambda: mix([x() for x in xs], range(1, len(xs) + 1), seed=1)
        )
        return chunks | mixes

    return shards | nest(st.recursive(leaves, nest, max_leaves=3))


class Lists(Stateful):
    def __iter__(self):
        return ([number] * number for number in super().__iter__())


@settings(max_examples=300)
@given(nestings(documents), st.integers(0, 2), st.lists(st.integers(0, 12), max_size=4))
def test_any_nesting_resumes_exactly_from_a_saved_file(make, epoch, cuts):
    (whole := make()).set_epoch(epoch)
    (dataset := make()).set_epoch(epoch)
    got = []
    for count in cuts:
        got += islice(iter(dataset), count)
        torch.save(dataset.state_dict(), file := io.BytesIO())
        (dataset := make()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert plain([*got, *dataset]) == plain(whole)


def test_the_order_is_new_in_each_epoch_and_fixed_in_every_release():
    shards, before = Shards(cut([3, 3, 3]), read, shuffle=4, seed=1), random.getstate()
    first = list(shards)
    shards.set_epoch(1)
    assert first == [4, 3, 5, 6, 1, 8, 0, 7, 2] != list(shards) == list(copy.deepcopy(shards))
    assert random.getstate() == before


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_set_epoch_reaches_pytorchs_persistent_workers(context):
    def epochs(**options):
        loader = data.DataLoader(shards, 4, num_workers=2, **options)
        return [shards.set_epoch(epoch) or flat(loader) for epoch in range(2)]

    shards = Shards(cut([5] * 5), read, shuffle=8)
    first, second = epochs(persistent_workers=True, multiprocessing_context=context)
    assert [first, second] == epochs() and first != second and sorted(first) == list(range(25))


def test_shards_made_in_a_worker_that_knows_no_rank_are_refused(monkeypatch):
    class Late(data.IterableDataset):
        def __iter__(self):
            return iter(Shards(cut([2]), read))

    loader = DataLoader(Late(), num_workers=1, multiprocessing_context="fork")
    assert flat(loader) == [0, 1]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="does not know its rank"):
        list(loader)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_torchdatas_loader_resumes_them():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        chunks = chunk_tokens(Shards(cut([9] * 4), documents, shuffle=5), 4)
        return StatefulDataLoader(chunks, 2, num_workers=2)

    head, resumed = flat(islice(loader := make(), 3)), make()
    resumed.load_state_dict(loader.state_dict())
    assert head + flat(resumed) == flat(make())


def test_a_resume_reads_only_the_shards_of_its_run():
    def noting(shard):
        opened.append(shard)
        return read(shard)

    opened, shards = [], Shards(cut([10] * 1000), noting, shuffle=30)
    for given_before in (9950, 9960):
        rest = list(shards)[given_before:]
        list(islice(shards, given_before))
        state = shards.state_dict()
        assert len(pickle.dumps(state)) < 400
        opened.clear()
        shards.load_state_dict(state)
        assert next(iter(shards)) == rest[0] and len(opened) == 3


def test_the_next_run_is_read_while_this_one_is_given():
    counts = Counter()
    shards = Shards([0], lambda _: (counts.update("n") or n for n in range(100)), shuffle=20)
    assert max(np.diff([counts["n"] for _ in shards])) == 1


def test_an_async_read_has_the_next_shards_open_and_closes_them():
    async def waits_for_the_next(shard):
        opened.add(shard)
        try:
            while shard < 5 and shard + 1 not in opened:
                await asyncio.sleep(0)
            for sample in range(40):
                yield shard, sample
        finally:
            closed.add(shard)

    opened, closed = set(), set()
    shards = Shards(range(6), waits_for_the_next)
    assert list(islice(shards, 45))[-1] == (1, 4)
    assert opened == closed and len(opened) > 2
    assert list(shards) == [(shard, sample) for shard in range(6) for sample in range(40)]


async def test_an_async_read_works_on_a_thread_that_runs_a_loop():
    assert list(Shards(cut([3, 0, 20]), read_async)) == list(range(23))


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_names_the_shard_after_the_samples_before_it(is_async):
    def fails(shard):
        yield shard
        if shard == "b":
            raise OSError("cut short")

    async def fails_async(shard):
        for sample in fails(shard):
            yield sample

    samples = iter(Shards([*"abc"], fails_async if is_async else fails))
    assert [next(samples), next(samples)] == ["a", "b"]
    with pytest.raises(OSError, match="cut short, in the shard b"):
        next(samples)


def test_a_state_that_does_not_fit_is_refused():
    shards = Shards(cut([4, 4]), read)
    shards.set_epoch(2)
    list(islice(shards, 3))
    state = shards.state_dict()
    with pytest.raises(ValueError, match="other shards"):
        Shards(cut([4, 5]), read).load_state_dict(state)
    with pytest.raises(ValueError, match="other shards"):
        Shards([slice(1)], read).load_state_dict(Shards([slice(2)], read).state_dict())
    with pytest.raises(ValueError, match="rank 0 of 2 ranks"):
        shards.load_state_dict(state | {"ranks": 2})
    with pytest.raises(ValueError, match="own state_dict"):
        shards.load_state_dict({})
    (shorter := Shards(cut([4, 4]), lambda _: [0])).load_state_dict(state)
    with pytest.raises(ValueError, match="would discard"):
        shorter.set_epoch(1)
    with pytest.raises(ValueError, match="fewer samples"):
        list(shorter)
    list(islice(shards := Shards([0], lambda _: range(9), shuffle=9), 5))
    (shorter := Shards([0], lambda _: range(3), shuffle=9)).load_state_dict(shards.state_dict())
    with pytest.raises(ValueError, match="fewer samples"):
        list(shorter)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Shards([], read), "no shards"),
        (lambda: Shards("a.jsonl", read), "must be a list"),
        (lambda: Shards({"a", "b"}, read), "same order"),
        (lambda: Shards([1], None), "read must be"),
        (lambda: Shards([1], read, shuffle=True), "shuffle must be a whole number"),
        (lambda: list(Shards([1], str)), "must yield"),
        (lambda: chunk_tokens([[1]], 0), "length must be"),
        (lambda: chunk_tokens("text", 2), "documents must be"),
        (lambda: list(chunk_tokens(["text"], 2)), "whole numbers"),
        (lambda: list(chunk_tokens([[0.5]], 2)), "whole numbers"),
        (lambda: list(chunk_tokens([torch.ones(1, 3).long()], 2)), "flat"),
        (lambda: mix([], []), "no datasets"),
        (lambda: mix([[1], [2]], [1]), "1 weights for 2"),
        (lambda: mix([[1], [2]], [1, -1]), "0 or more"),
        (lambda: mix([[1], [2]], [0, 0]), "not all 0"),
        (lambda: mix([[1], [2]], [1, float("nan")]), "finite"),
        (lambda: mix([[1]], "1"), "list of numbers"),
        (lambda: mix([iter([1])], [1]), "only once"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_chunks_are_int64_and_only_the_last_remainder_is_dropped():
    parts = [[1, 2], np.array([3, 4, 5, 6, 7, 8], np.uint16), (), torch.tensor([9, 10])]
    chunks = list(chunk_tokens(iter(parts), 3))
    assert plain(chunks) == [[1, 2, 3], [4, 5, 6], [7, 8, 9]] and chunks[0].dtype == torch.int64


def test_the_state_after_an_error_has_the_chunk_that_was_begun(tmp_path):
    def make(*failing):
        faults = Faults(tmp_path, failing)
        return chunk_tokens(Shards(cut([9]), lambda x: ([n] * 2 for n in faults.read(x))), 5)

    got, first, second, third = [], make(4), make(), make()
    with pytest.raises(ConnectionError):
        got.extend(first)
    second.load_state_dict(first.state_dict())
    got += islice(second, 1)
    third.load_state_dict(second.state_dict())
    assert plain([*got, *third]) == plain(make())


def test_a_part_has_a_state_only_if_its_inputs_do():
    assert not hasattr(mix([Sharded(4), [1]], [1, 1]), "state_dict")
    assert hasattr(mix([Stateful(4), [1]], [1, 1]), "state_dict")


def test_a_mix_follows_its_weights_and_ends_when_all_have_ended_once():
    small, large = Shards(cut([5] * 4, -20), read, shuffle=9), range(3000)
    got = list(mix([small, large, ["never"], []], [1, 3, 0, 1]))
    laps = [sample for sample in got if sample < 0]
    assert [sample for sample in got if sample >= 0] == list(large)
    assert 900 < len(laps) < 1100
    assert laps[:20] != laps[20:40] and sorted(laps[:20]) == sorted(laps[20:40])


def test_a_mix_inside_a_mix_draws_on_its_own():
    inner = mix([["a"] * 999, ["b"] * 999], [1, 1])
    first = [
        next(iter(outer.set_epoch(n) or outer))
        for outer in [mix([inner, ["c"]], [1, 1])]
        for n in range(60)
    ]
    assert set(first) == set("abc")
