"""Saving and resuming a loader. The run that was never stopped is the reference."""

import base64
import io
import itertools
import json
import os
import pickle
import random

import pytest
import torch
from torch.utils import data

from aprefetch import DataLoader, stream

from ..helpers import ROOT, values
from .datasets import Augmented, Counting, Sharded, Stateful, rows, seed_everything

KINDS = {
    "seed": lambda **k: DataLoader(Augmented(10), 3, True, seed=1, **k),
    "generator": lambda **k: DataLoader(range(10), 3, True, generator=torch.Generator(), **k),
    "global RNG": lambda **k: DataLoader(range(10), 3, True, **k),
    "distributed": lambda **k: DataLoader(
        range(20), 3, sampler=data.DistributedSampler(range(20), 2, 1), **k
    ),
    "iterable": lambda **k: DataLoader(Stateful(12), 2, **k),
    "transform": lambda **k: DataLoader(Augmented(10), 3, True, seed=1, transform=list, **k),
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def train(loader, first=0, saves=None):
    """Run up to epoch 2, and save after each batch and each epoch."""
    seen = []

    def save():
        if saves is not None:
            saves.append((len(seen), stored(loader.state_dict()), torch.get_rng_state()))

    save()
    for epoch in range(first, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            seen += rows([batch])
            save()
        save()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
@pytest.mark.parametrize("kind", KINDS)
def test_resuming_anywhere_gives_the_run_that_was_never_stopped(kind, workers):
    seed_everything(0)
    whole = train(KINDS[kind](**workers), saves=(saves := []))
    for done, state, rng in saves:
        loader = KINDS[kind](**workers)
        loader.load_state_dict(state)
        assert stored(loader.state_dict()) == state
        torch.set_rng_state(rng)
        got = train(loader, state["epoch"])
        assert got == whole[done:], done


@pytest.mark.parametrize("kind", ["seed", "generator"])
def test_a_state_from_after_the_last_batch_resumes_with_the_next_epoch(kind):
    loader, resumed = KINDS[kind](), KINDS[kind]()
    for _ in loader:
        state = loader.state_dict()
    resumed.load_state_dict(state)
    assert [rows(resumed), rows(resumed)] == [rows(loader), rows(loader)]


def test_no_sample_is_loaded_twice_and_the_workers_may_change():
    loader = DataLoader(Augmented(40), 4, True, seed=3, num_workers=1)
    first = rows(itertools.islice(iterator := iter(loader), 3))
    resumed = DataLoader(dataset := Counting(40), 4, True, seed=3, num_workers=3)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(iterator)
    delivered = {index for batch in first for index in batch[0]}
    assert list(dataset.counts) == [int(index not in delivered) for index in range(40)]


def test_a_state_loads_on_another_rank_and_does_not_grow():
    def make(length, rank):
        return DataLoader(range(length), 2, sampler=data.DistributedSampler(range(length), 2, rank))

    def state_of(loader):
        loader.sampler.set_epoch(4)
        whole = rows(itertools.islice(iterator := iter(loader), 2))
        return loader.state_dict(), whole, iterator

    (other := make(12, 1)).load_state_dict(state_of(make(12, 0))[0])
    assert rows(other) == rows(state_of(make(12, 1))[2])
    small, large = (len(pickle.dumps(state_of(make(n, 0))[0])) for n in (12, 10**5))
    assert large < small + 50


@pytest.mark.fork
def test_batches_out_of_order_are_each_delivered_once():
    class Slow(Augmented):
        gate = torch.multiprocessing.Event()

        def __getitem__(self, index):
            assert index != 1 or self.gate.wait(30)
            return index

    loader, resumed, last = (DataLoader(Slow(14), num_workers=2, in_order=False) for _ in range(3))
    seen = values(itertools.islice(iterator := iter(loader), 4))
    resumed.load_state_dict(loader.state_dict())
    Slow.gate.set()
    seen += values(itertools.islice(iterator := iter(resumed), 5))
    last.load_state_dict(resumed.state_dict())
    iterator.close()
    assert sorted(seen + values(last)) == list(range(14))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_with_no_state_is_replayed(workers):
    loader, resumed = (DataLoader(Sharded(20), 2, num_workers=workers) for _ in range(2))
    list(itertools.islice(iterator := iter(loader), 3))
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(iterator)


def test_an_order_that_cannot_be_reproduced_is_an_error():
    class Unrepeatable:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(99), 99))

    loader = DataLoader(range(99), 9, sampler=Unrepeatable())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="order is not the one"):
            list(loader)


def test_setting_an_earlier_epoch_than_the_loaded_one_is_an_error():
    (loader := KINDS["distributed"]()).set_epoch(3)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="would discard the state"):
        loader.set_epoch(0)
    loader.sampler.set_epoch(0)
    with pytest.raises(ValueError, match="would discard the state"):
        list(loader)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: [],
        lambda state: state | {"version": 3},
        lambda state: state | {"batch": -1},
        lambda state: state | {"extra": 1},
        lambda state: state | {"generators": [[1, 2]]},
        lambda state: state | {"workers": [3]},
        lambda state: {key: state[key] for key in list(state)[:-2]},
        lambda state: state | {"batch": 2},
        lambda state: state | {"loader": (state["loader"][0] | {"batch_size": 4},)},
        lambda state: DataLoader(Augmented(10), 3, True, seed=2).state_dict(),
        lambda state: stream(KINDS["seed"](), checkpoint=True).state_dict(),
    ],
)
def test_a_wrong_state_is_refused_before_anything_changes(damage):
    first = rows([next(iterator := iter(loader := KINDS["seed"]()))])
    with pytest.raises((TypeError, ValueError), match="state"):
        loader.load_state_dict(damage(loader.state_dict()))
    assert first + rows(iterator) == rows(KINDS["seed"]())


def test_the_stored_state_of_version_1_loads():
    fixture = json.loads((ROOT / "tests/fixtures/loader-state-v1.json").read_text())
    (loader := KINDS["seed"]()).load_state_dict(fixture["state"])
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (1, 1)
    assert rows(loader) == fixture["rest"]


async def test_under_async_for_the_state_follows_deliveries():
    loader, resumed = (KINDS["seed"](num_workers=1) for _ in range(2))
    await anext(iterator := aiter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert rows([batch async for batch in iterator]) == rows(resumed)
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["seed", "generator", "distributed"])
def test_a_stream_over_the_loader_resumes_anywhere(kind):
    def run(state=None):
        batches, seen = stream(KINDS[kind](num_workers=1), "cpu", checkpoint=True), []
        if state:
            batches.load_state_dict(state)
        for _, each in batches.epochs(2):
            seen.append((None, batches.state_dict()))
            seen += [(rows([batch]), batches.state_dict()) for batch in each]
        return seen

    whole = run()
    for done, (_, state) in enumerate(whole):
        assert [b for b, _ in run(state) if b] == [b for b, _ in whole[done + 1 :] if b], done


class Unsized:
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    "make", [KINDS["iterable"], lambda: DataLoader(range(4), 2, sampler=Unsized())]
)
def test_an_epoch_of_unknown_length_is_not_repeated_after_its_last_batch(make):
    loader, resumed = make(), make()
    for _ in loader:
        state = loader.state_dict()
    resumed.load_state_dict(state)
    assert train(resumed, state["epoch"]) == rows(loader)


class CountsItsEpochs:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(8), 8))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_counts_its_own_epochs_resumes_in_mid_epoch(workers):
    loader, resumed = (
        DataLoader(range(8), 2, sampler=CountsItsEpochs(), num_workers=workers) for _ in range(2)
    )
    next(iterator := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [rows(resumed), rows(resumed)] == [rows(iterator), rows(loader)]


class Shifting(Stateful):
    """Each epoch has other samples."""

    epoch = 0

    def __iter__(self):
        is_new = not self.start
        self.epoch += is_new
        yield from (index + 100 * self.epoch for index in super().__iter__())

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.start, self.epoch = state["at"], state["epoch"]


def test_a_persistent_worker_with_no_batch_delivered_keeps_its_last_epochs_state():
    loader, resumed = (DataLoader(Shifting(8), **WORKERS[2]) for _ in range(2))
    list(loader)
    next(iterator := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == values(iterator) == [201, 202, 203, 204, 206]


def test_new_persistent_workers_do_not_repeat_the_first_epochs_augmentation():
    loader, resumed = (DataLoader(Augmented(2), **WORKERS[2]) for _ in range(2))
    first = rows(loader)
    resumed.load_state_dict(loader.state_dict())
    loader.close()
    assert first not in (rows(resumed), rows(loader))


class Refills:
    def __iter__(self):
        indices = [0, 0]
        for first in range(0, 6, 2):
            indices[:] = first, first + 1
            yield indices


def test_a_sampler_may_refill_one_list():
    assert rows(DataLoader(range(6), batch_sampler=Refills(), seed=0)) == [[0, 1], [2, 3], [4, 5]]


def test_the_loaders_own_state_follows_a_streams_deliveries():
    loader, resumed = (DataLoader(Augmented(40), seed=0, num_workers=1) for _ in range(2))
    next(iterator := iter(batches := stream(loader, "cpu", depth=30)))
    while batches.stats().peak_bytes < 30 * 32:
        os.sched_yield()
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(iterator)


@pytest.mark.parametrize("kind", ["seed", "generator", "global RNG"])
def test_a_loop_without_set_epoch_goes_on_from_the_states_epoch(kind):
    loader = KINDS[kind]()
    whole = [(rows([batch]), loader.state_dict()) for _ in range(2) for batch in loader]
    for done, (_, state) in enumerate(whole, 1):
        (resumed := KINDS[kind]()).load_state_dict(state)
        got = [rows([batch]) for _ in range(state["epoch"], 2) for batch in resumed]
        assert got == [batch for batch, _ in whole[done:]]


def test_a_samplers_new_epoch_starts_a_pass_though_passes_had_counted_to_it():
    loader, resumed = KINDS["seed"](), KINDS["seed"]()
    rows(loader)
    next(iter(loader))  # as Lightning cycles the shorter of two loaders
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        each.sampler.set_epoch(1)
    assert rows(resumed) == rows(loader)


def test_an_epoch_set_just_after_iter_is_the_passs_own():
    loader, resumed = KINDS["seed"](num_workers=1), KINDS["seed"]()
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(3)
    assert rows(resumed) == rows(batches)


def test_a_loader_that_an_earlier_release_pickled_goes_on():
    fixture = json.loads((ROOT / "tests/fixtures/pickled-loaders.json").read_text())
    for each in fixture:
        assert rows(pickle.loads(base64.b64decode(each["pickle"]))) == each["next"]
