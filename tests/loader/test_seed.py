"""`seed`: results that do not depend on the workers, and the schedule that this frees."""

import json
import multiprocessing

import pytest
import torch
from torch.utils import data

from aprefetch import DataLoader

from ..batches import assert_same
from ..helpers import PATIENCE, ROOT, collect, values
from .datasets import Augmented, Counting, rng_states, rows, seed_everything
from .test_drop_in import DrawsLazily, Mixed


def epochs(loader, count=3):
    return [rows(loader) for _ in range(count)]


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": DrawsLazily()}])
def test_nothing_depends_on_the_workers_or_touches_the_trainers_rngs(order):
    results = []
    for workers, persistent in [(0, False), (1, False), (3, False), (2, True)]:
        seed_everything(workers)
        before = rng_states()
        options = {"num_workers": workers, "persistent_workers": persistent, **order}
        results.append(epochs(DataLoader(Augmented(20), 6, seed=7, **options)))
        assert rng_states() == before
    assert all(result == results[0] for result in results)
    assert len({str(epoch) for epoch in results[0]}) == 3
    assert epochs(DataLoader(Augmented(20), 6, seed=8, **order)) != results[0]


def test_each_sample_rank_and_generator_has_its_own_draws():
    drawn = []
    for rank in range(2):
        sampler = data.DistributedSampler(range(40), 2, rank)
        for epoch in epochs(DataLoader(Augmented(40), 5, sampler=sampler, seed=0)):
            drawn += [round(x, 6) for batch in epoch for column in batch[1:] for x in column]
    assert len(set(drawn)) == len(drawn) == 360


@pytest.mark.parametrize("form", ["dict", "array", "two dtypes"])
def test_a_batch_that_workers_share_is_the_one_that_one_would_make(form):
    one, two = (list(DataLoader(Mixed(9, form, ()), 7, num_workers=n, seed=0)) for n in (1, 2))
    assert_same(two, one)


class Who(Augmented):
    def __init__(self, length):
        super().__init__(length)
        self.others = multiprocessing.Semaphore(0)

    def __getitem__(self, index):
        self.others.release()
        return data.get_worker_info().id


def test_batches_go_to_the_workers_in_turn():
    assert values(DataLoader(Who(6), num_workers=2, seed=0)) == [0, 1] * 3


def test_a_pass_after_a_whole_one_takes_no_later_epochs_draws():
    loader, seen = DataLoader(Augmented(1), seed=0), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        seen += [str(rows(loader)) for _ in range(3)]
    assert len(set(seen)) == 9


def test_the_seeded_batches_are_those_of_earlier_releases():
    fixture = json.loads((ROOT / "tests/fixtures/seeded-batches.json").read_text())
    for name, sampler in {"stock": None, "own": OwnOrder()}.items():
        loader = DataLoader(Augmented(6), 4, sampler is None, sampler, seed=7)
        got = [rows(loader), rows([next(iter(loader))]), rows(loader)]
        loader.set_epoch(9)
        assert [*got, rows(loader)] == fixture[name]


class OwnOrder:
    def __iter__(self):
        return (int(torch.randint(6, ())) for _ in range(6))


def test_the_next_epoch_starts_early_and_no_sample_is_read_twice():
    dataset = Who(6)
    with DataLoader(
        dataset, num_workers=1, persistent_workers=True, shuffle=True, seed=0, overlap_epochs=True
    ) as loader:
        list(loader)
        assert all(dataset.others.acquire(timeout=PATIENCE) for _ in range(8))
    counting = Counting(12)
    with DataLoader(
        counting, 2, num_workers=2, persistent_workers=True, seed=0, overlap_epochs=True
    ) as loader:
        epochs(loader)
    assert set(counting.counts[8:]) == {3} and set(counting.counts) <= {3, 4}


@pytest.mark.parametrize("numbers", [[0, 1, 2], [0, 5, 5, 2]])
@pytest.mark.parametrize("on_sampler", [False, True])
def test_a_wrong_guess_is_thrown_away(numbers, on_sampler):
    def read(**options):
        sampler = data.DistributedSampler(range(9), 1, 0)
        loader = DataLoader(Augmented(9), 2, sampler=sampler, seed=0, **options)
        for epoch in numbers:
            (sampler if on_sampler else loader).set_epoch(epoch)
            yield rows(loader)

    assert list(read(num_workers=2, persistent_workers=True)) == list(read())


@pytest.mark.fork
def test_no_guess_is_made_for_a_dataset_with_set_epoch():
    class Changes(Augmented):
        epoch = torch.zeros((), dtype=torch.int64).share_memory_()

        def set_epoch(self, epoch):
            self.epoch.fill_(epoch)

        def __getitem__(self, index):
            return int(self.epoch)

    loader = DataLoader(Changes(3), num_workers=1, persistent_workers=True, seed=0)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert values(loader) == [epoch] * 3


async def test_on_threads_only_the_shuffle_is_promised():
    def make(**options):
        return DataLoader(range(9), shuffle=True, seed=0, **options)

    with pytest.warns(RuntimeWarning, match="only the shuffle"):
        assert values(make(concurrency=3)) == values(make())
    assert values(await collect(make())) == values(make())
