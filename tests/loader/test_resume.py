"""Resuming on another layout, what a state costs, what is refused, and the stored formats."""

import gzip
import itertools
import json
import multiprocessing
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils import data
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from aprefetch import DataLoader, fan_out, stream

from ..helpers import ROOT
from . import resumables
from .datasets import Sharded, Stateful, rows
from .test_state import stored

FIXTURES = ROOT / "tests/fixtures"


def cut(make, count, other=None):
    """Return a new loader with the state after some batches, and the batches that followed."""
    loader, resumed = make(), (other or make)()
    list(itertools.islice(batches := iter(loader), count))
    resumed.load_state_dict(stored(loader.state_dict()))
    return resumed, rows(batches)


@pytest.mark.parametrize("number", range(40))
def test_the_rest_of_an_epoch_is_dealt_out_on_any_ranks_and_batch_size(number):
    rng, state, seen = random.Random(number), None, Counter()
    kind = rng.choice([data.DistributedSampler, StatefulDistributedSampler])
    size, seed = rng.randint(40, 90), rng.choice([None, 1])
    for steps in (rng.randint(1, 2), rng.randint(0, 1), None):
        ranks, batch = rng.randint(1, 4), rng.randint(1, 3)
        for rank in reversed(range(ranks)):
            sampler = kind(range(size), ranks, rank)
            loader = DataLoader(range(size), batch, sampler=sampler, seed=seed)
            if state:
                loader.load_state_dict(state)
            loader.set_epoch(2)
            batches = iter(loader)
            seen.update(x for b in itertools.islice(batches, steps) for x in b.tolist())
        state = stored(loader.state_dict())
        del batches
    assert sorted(seen) == list(range(size)) and seen.total() - size < ranks
    loader.set_epoch(3)
    assert rows(loader) == rows(data.DataLoader(range(size), batch, sampler=sampler))


@pytest.mark.parametrize(("saved", "now"), [(0, 2), (2, 0), (2, 1)])
@pytest.mark.parametrize("kind", [Sharded, Stateful])
def test_an_iterable_finishes_its_epoch_with_the_saved_workers(kind, saved, now):
    def make(workers=saved):
        return DataLoader(kind(20), 2, num_workers=workers, persistent_workers=workers > 0)

    resumed, rest = cut(make, 3, lambda: make(now))
    assert [rows(resumed), rows(resumed)] == [rest, rows(make(now))]


class Changing(data.IterableDataset):
    """Only the second worker's samples differ, and only in the middle of a batch."""

    def __init__(self, odd):
        self.odd = odd

    def __iter__(self):
        info = data.get_worker_info()
        yield from [0, self.odd if info is None or info.id else 0, 0, 1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"collate_fn": torch.tensor}])
def test_a_replay_that_differs_is_refused_before_the_first_batch(options):
    resumed, _ = cut(
        lambda: DataLoader(Changing(1), 3, **options),
        2,
        lambda: DataLoader(Changing(2), 3, **options),
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not those that it gave before"):
            next(iter(resumed))


class Costly(Stateful):
    def __init__(self, length):
        super().__init__(length)
        self.saves = multiprocessing.Value("i", 0)

    def state_dict(self):
        self.saves.value += 1
        time.sleep(1)  # so the next can be afforded only after most of a minute
        return super().state_dict()


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_that_nobody_asks_for_is_taken_rarely_or_never(workers):
    loader = DataLoader(dataset := Costly(200), 2, num_workers=workers)
    assert len(list(loader)) == 100 and dataset.saves.value == workers
    list(itertools.islice(batches := iter(loader), 50))
    (resumed := DataLoader(Stateful(200), 2, num_workers=workers)).load_state_dict(
        loader.state_dict()
    )
    assert rows(resumed) == rows(batches)


class CountsLate(Stateful):
    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < self.length:
            yield self.at
            self.at += 1


def test_a_workers_state_that_is_one_behind_repeats_nothing():
    resumed, rest = cut(lambda: DataLoader(CountsLate(12), 2, num_workers=1), 3)
    assert rows(resumed) == rest


class Augments(Stateful):
    def __iter__(self):
        return (index + random.random() for index in super().__iter__())


def test_a_workers_generators_go_on():
    resumed, rest = cut(lambda: DataLoader(Augments(40), 2, num_workers=2), 7)
    assert rows(resumed) == rest


class SavesInMidBatch(Stateful):
    def __iter__(self):
        for index in super().__iter__():
            if index == 5:
                self.save()  # as a signal handler might
            yield index


def test_a_state_taken_inside_a_batch_is_from_before_it():
    loader, states = DataLoader(dataset := SavesInMidBatch(8), 4), []
    dataset.save = lambda: states.append(loader.state_dict())
    list(loader)
    (resumed := DataLoader(Stateful(8), 4)).load_state_dict(*states)
    assert rows(resumed) == [[4, 5, 6, 7]]


class ResetsAsItCloses(Stateful):
    def __iter__(self):
        try:
            yield from super().__iter__()
        finally:
            self.at = 0


def test_a_state_after_a_break_is_from_before_the_clean_up():
    loader, resumed = (DataLoader(ResetsAsItCloses(8), 2) for _ in range(2))
    list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == [[6, 7]]


class AwaitedStateful:
    __init__, share = Stateful.__init__, Stateful.share
    state_dict, load_state_dict, start, at = Stateful.state_dict, Stateful.load_state_dict, 0, 0

    async def __aiter__(self):
        for index in Stateful.__iter__(self):
            yield index


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("count", [1, 4])
def test_an_async_iterable_resumes(workers, count):
    resumed, rest = cut(lambda: DataLoader(AwaitedStateful(20), 2, num_workers=workers), count)
    assert rows(resumed) == rest


@dataclass
class Cut:
    number: int


class Cuts:
    def __getitem__(self, each):
        return each.number


class Resuming:
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        start, self.start = self.start, 0
        return map(Cut, range(start, 10))


class Shortened:
    def __init__(self, start=0):
        self.start = start

    def __len__(self):
        return 10 - self.start

    def __iter__(self):
        return map(Cut, range(self.start, 10))


@pytest.mark.parametrize("kind", [Resuming, Shortened])
def test_a_sampler_that_the_user_has_resumed_is_not_skipped_twice(kind):
    def make(start=0):
        return DataLoader(Cuts(), None, sampler=kind(start))

    loader, resumed = make(), make(3)
    list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(range(3, 10))


def test_the_state_follows_the_pass_that_a_peek_interrupted():
    loader, resumed = (DataLoader(range(40), 4, True, seed=0) for _ in range(2))
    list(itertools.islice(batches := iter(loader), 3))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [rows(resumed), rows(resumed)] == [rows(batches), rows(loader)]


@pytest.mark.parametrize(
    "read",
    [
        lambda loader: fan_out(loader, ["cpu", "cpu"]).lockstep(),
        lambda loader: stream(loader, "cpu", restart=False),
        lambda loader: stream(stream(loader, "cpu"), "cpu"),
        lambda loader: stream((batch for batch in loader), "cpu"),
    ],
)
def test_a_loader_that_something_reads_ahead_refuses_a_wrong_state(read):
    batches = iter(read(loader := DataLoader(range(40))))
    next(batches)
    with pytest.raises(RuntimeError, match="checkpoint=True"):
        loader.state_dict()
    list(batches)
    assert loader.state_dict()["epoch"] == 1


def test_a_loader_under_a_stream_with_a_checkpoint_has_a_right_state_too():
    read_all = threading.Event()
    loader = DataLoader(range(5), collate_fn=lambda x: read_all.set() if x == [4] else x[0])
    with stream(loader, "cpu", checkpoint=True) as batches:
        next(iterator := iter(batches)), next(iterator), next(iterator)
        assert read_all.wait(30)
        assert loader.state_dict()["batch"] == batches.state_dict()["source"]["batch"] == 3


class Ranked(resumables.StartsAtTheLoad):
    def __init__(self, rank):
        self.rank = rank


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: DataLoader(range(7), sampler=Ranked(rank)),
        lambda rank: DataLoader(
            resumables.Noisy(), sampler=data.DistributedSampler(range(7), 2, rank)
        ),
        lambda rank: DataLoader(
            range(7), sampler=data.DistributedSampler(range(7), 2, rank), in_order=False
        ),
    ],
)
def test_a_state_that_belongs_to_its_rank_is_refused_by_another(make):
    with pytest.raises(ValueError, match="belongs to rank 0"):
        cut(lambda: make(0), 2, lambda: make(1))


FORMATS = {
    "generator": lambda: DataLoader(range(10), 3, True, generator=torch.Generator().manual_seed(5)),
    "distributed": lambda: DataLoader(
        range(20), 3, sampler=data.DistributedSampler(range(20), 2, 1), seed=0
    ),
    "stateful": lambda: DataLoader(Stateful(12), 2, num_workers=2, generator=torch.Generator()),
    "replayed": lambda: DataLoader(Sharded(12), 2, generator=torch.Generator()),
    "sampler": lambda: DataLoader(resumables.Noisy(), 2, sampler=resumables.RewindsAtItsEnd()),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
@pytest.mark.parametrize("kind", FORMATS)
def test_torchs_distributed_checkpoint_loads_a_state_into_a_new_loader(kind, tmp_path):
    loader, resumed = FORMATS[kind](), FORMATS[kind]()
    next(batches := iter(loader))
    dcp.save({"data": loader}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"data": resumed}, checkpoint_id=tmp_path, no_dist=True)
    assert rows(resumed) == rows(batches)


@pytest.mark.filterwarnings("ignore:.*version 1 has nothing to check")
@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_states_load(version):
    for each in json.loads(
        gzip.decompress((FIXTURES / f"loader-states-v{version}.json.gz").read_bytes())
    ):
        (loader := FORMATS[each["kind"]]()).load_state_dict(each["state"])
        first = rows([next(batches := iter(loader))])
        (again := FORMATS[each["kind"]]()).load_state_dict(stored(loader.state_dict()))
        assert [first + rows(batches), rows(loader)] == each["rest"]
        assert [first + rows(again), rows(again)] == each["rest"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("workers", [[], [{}], [{}, {}], [None, None]])
def test_a_state_with_damaged_workers_is_refused(version, workers):
    fixture = json.loads(
        gzip.decompress((FIXTURES / f"loader-states-v{version}.json.gz").read_bytes())
    )
    state = next(each["state"] for each in fixture if each["kind"] == "stateful")
    with pytest.raises(ValueError, match="damaged"):
        FORMATS["stateful"]().load_state_dict(state | {"workers": workers})
