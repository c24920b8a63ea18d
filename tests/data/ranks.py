"""What each rank runs for test_ranks.py: `python -m tests.data.ranks NAME RANK RANKS FILE`."""

import asyncio
import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from datetime import timedelta
from itertools import islice

import pytest
import torch
import torch.distributed as dist

import aprefetch
from aprefetch import BucketSampler, DataLoader, Shards
from aprefetch._sync.ballot import Ballot
from aprefetch._sync.ranks import gathered

from .shards import Faults, Wrapper, cut, flat, read


def steps(batches):
    """A collective for each batch, as DDP makes: unequal counts would hang."""
    return [dist.all_reduce(torch.ones(1)) or batch for batch in batches]


class Fails:
    def __init__(self, length, at):
        self.length, self.at = length, at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.at:
            raise KeyError(index)
        return index


def each_sample_once(rank, ranks):
    for seed in range(10):
        draw = random.Random(seed)
        sizes = [draw.randrange(15) for _ in range(draw.randint(1, 7))]
        shuffle, workers, stop = draw.choice([0, 4, 30]), draw.randint(0, 2), draw.randint(1, 3)
        with tempfile.TemporaryDirectory() as folder:
            faults = Faults(folder, [draw.randrange(30)], "dies" if workers else "raises")
            shards = Shards(cut(sizes), faults.read, shuffle=shuffle)
            loader = DataLoader(shards, 2, num_workers=workers, retries=1)
            got, state = flat(islice(loader, stop)), loader.state_dict()
            if not state["epoch"]:
                resumed = DataLoader(shards, 2, num_workers=2 - workers, retries=1)
                resumed.load_state_dict(state)
                got += flat(resumed)
        assert sorted(sum(gathered(got), [])) == list(range(sum(sizes))), seed  # noqa: RUF017

    shards = Shards(cut([5, 5]), read)
    spawned = torch.utils.data.DataLoader(shards, num_workers=1, multiprocessing_context="spawn")
    assert flat(spawned) == list(shards) != list(range(10))
    next(iter(loader := DataLoader(shards)))
    with pytest.raises(ValueError, match="belongs to rank"):
        loader.load_state_dict(gathered(loader.state_dict())[rank - 1])

    for count in range(7, 30):
        shares = gathered(list(sampler := BucketSampler([3, 4, 5] * count, 20)))
        assert {len(share) for share in shares} == {len(sampler)}
        assert sorted(n for share in shares for batch in share for n in batch) == [
            *range(3 * count)
        ]
    with pytest.raises(ValueError, match="1 batches, which 3 ranks"):
        BucketSampler([1] * 9, 20)


def equal_steps(rank, ranks):
    persistent = {"num_workers": 2, "persistent_workers": True}
    for options in ({}, persistent, {"num_workers": 1, "transform": torch.clone}):

        def make(dataset=range(7 + 5 * rank), options=options):
            return DataLoader(dataset, equal_steps=True, **options)

        loader = make()
        assert flat(steps(loader)) == list(range(7)) and loader.stats().batches == 7
        assert bool(loader.stats().dropped) == bool(rank)
        for stop in (1, 3, 7):
            assert len(steps(islice(loader, stop))) == stop
            dist.barrier()
        assert flat(steps(aprefetch.stream(loader, "cpu"))) == list(range(7))
        list(islice(loader, 1 + rank))  # ranks that leave at different moments
        assert asyncio.run(count_async(loader)) == 7

        for stop in (4, 7):
            steps(islice(loader := make(), stop))
            (resumed := make()).load_state_dict(loader.state_dict())
            assert [len(steps(resumed)), len(steps(resumed))] == [7 - stop, 7]

        loader = make(Fails(9, 4 if rank else None))
        for _ in range(2):
            count = 0
            with contextlib.suppress(KeyError):
                for batch in loader:
                    count += len(steps([batch]))
            assert gathered(count) == [4] * ranks

        batches, count = iter(loader), 0
        for _ in range(12):
            with contextlib.suppress(KeyError, StopIteration):
                count += len(steps([next(batches)]))
        assert count == 8
        assert not list(make(range(rank)))
        assert len(steps(make(Shards(cut([9, 4]), read), options | {"batch_size": 1}))) in range(
            2, 5
        )

    def wrapped():
        shards = Shards(cut([20] * 5), read, shuffle=7)
        return DataLoader(Wrapper(shards), 4, equal_steps=True)

    list(loader := wrapped())  # one rank leaves a tail, which the next epoch must not begin with
    (resumed := wrapped()).load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(loader)


def errors_on_one_rank(rank, ranks):
    for workers in (0, 1):
        dataset = Fails(3, 0 if rank else None)
        loader = DataLoader(dataset, num_workers=workers, equal_steps=True)
        with pytest.raises(KeyError) if rank else contextlib.nullcontext():
            assert not list(loader)
        dist.barrier()
        dataset.at = None
        assert len(steps(loader)) == 3

    def transform(batch):
        if batch.item() == 2:
            is_ahead.set()
        return Fails(9, 2 if rank else None)[batch.item()]

    is_ahead, count = threading.Event(), 0
    loader = DataLoader(range(9), transform=transform, force_overlap=True, equal_steps=True)
    with contextlib.suppress(KeyError):
        for _ in loader:
            count += 1
            is_ahead.wait()
    assert gathered(count) == [2] * ranks

    dist.barrier()
    dist.default_pg_timeout, usual = timedelta(seconds=3), dist.default_pg_timeout
    (ballot := Ballot()).begin_pass()
    if rank:  # a vote outlasts the wait for it, as one does that is left over from a pass
        with pytest.raises(RuntimeError, match="stopped answering"):
            (vote := ballot.cast([rank])).wait_for_ranks(bool)
    dist.barrier()
    dist.default_pg_timeout = usual
    assert (vote if rank else ballot.cast([rank])).result() == [0]


def spawned_with_a_dataset(rank, shards, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    for context in ("fork", "spawn"):
        got = flat(DataLoader(shards, num_workers=1, multiprocessing_context=context))
        assert got == list(range(3 * rank, 3 * rank + 3)), context
    dist.barrier()
    dist.destroy_process_group()


async def count_async(loader):
    return len([batch async for batch in loader])


def a_rank_dies(rank, ranks):
    loader = DataLoader(range(100), num_workers=1, equal_steps=True)
    with pytest.raises(RuntimeError, match="lost another rank"):
        for step, _ in enumerate(loader):
            if rank and step == 5:
                os.kill(os.getpid(), signal.SIGKILL)
    assert loader.state_dict()["batch"] == step + 1
    print("survived")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, rank, ranks, file = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{file}", rank=int(rank), world_size=int(ranks))
    globals()[name](int(rank), int(ranks))
    if name != "a_rank_dies":
        dist.barrier()
        dist.destroy_process_group()
