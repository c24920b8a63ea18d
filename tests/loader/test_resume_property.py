"""Cut a run anywhere, twice over. It goes on as the run that never stopped."""

import itertools
import os
import random
from typing import Any, NamedTuple

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import sampler as torchdatas

from aprefetch import DataLoader

from .datasets import seed_everything
from .resumables import ITERABLES, KINDS, SIZE, Endless, GlobalGenerator, Noisy, OwnIterator
from .test_state import stored

pytestmark = pytest.mark.filterwarnings("ignore:Length of IterableDataset")
EPOCHS, EXAMPLES = 3, int(os.environ.get("EXAMPLES", "120"))


def sequential():
    return None


def own_generator():
    return data.RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(1))


def global_generator():
    return data.RandomSampler(range(SIZE))


def distributed():
    return data.DistributedSampler(range(SIZE), 2, 1)


def stateful_distributed():
    return torchdatas.StatefulDistributedSampler(range(SIZE), 2, 1)


def stateful_random():
    return torchdatas.RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(1))


def plain():
    return range(SIZE)


STOCK = [sequential, own_generator, global_generator, distributed]


class Program(NamedTuple):
    dataset: Any
    sampler: Any
    options: dict
    tells: str | None  # whose set_epoch it calls
    steps: int | None  # after which it breaks

    @classmethod
    def draw(cls, rng):
        options = {"batch_size": rng.choice([None, 1, 2, 3])}
        options |= rng.choice([{}, {}, {}, {"num_workers": 2}, {"transform": torch.as_tensor}])
        if "num_workers" in options and rng.random() < 0.5:
            options["persistent_workers"] = True
        if options["batch_size"] and rng.random() < 0.2:
            options["drop_last"] = True
        if rng.random() < 0.45:
            dataset, sampler = rng.choice(ITERABLES), sequential
        else:
            dataset = rng.choice([plain, plain, Noisy])
            sampler = rng.choice([*KINDS, *STOCK, stateful_distributed, stateful_random])
            options |= rng.choice([{}, {"seed": 3}])
            if options["batch_size"] and rng.random() < 0.2:
                options["torchdatas_batches"] = True
        is_endless = "Endless" in dataset.__name__ or sampler is Endless
        # What lasting workers have read ahead is lost to a break, by an amount that timing decides.
        may_break = not options.get("persistent_workers") or dataset is plain
        never_ends = sampler is OwnIterator and options["batch_size"]  # each batch calls `iter()`
        if never_ends or (is_endless and not may_break):
            return cls.draw(rng)
        tells = rng.choice(["loader", "sampler", "dataset", None])
        breaks = is_endless or (may_break and tells == "loader" and rng.random() < 0.3)
        return cls(dataset, sampler, options, "loader" if breaks else tells, 2 if breaks else None)

    def run(self, state, done, rng_state):
        """Return the batches, and each moment's state with the epoch's batches so far."""
        seed_everything(0)
        dataset, sampler = self.dataset(), self.sampler()
        seen, saves = [], []
        options = self.options | {"sampler": sampler}
        if options.pop("torchdatas_batches", False):
            batching = options.pop("batch_size"), options.pop("drop_last", False)
            inner = range(SIZE) if options.pop("sampler") is None else sampler
            options["batch_sampler"] = torchdatas.BatchSampler(inner, *batching)
        with DataLoader(dataset, **options) as loader:
            told = {"loader": loader, "sampler": sampler, "dataset": dataset}.get(self.tells)
            if state is not None:
                loader.load_state_dict(stored(state))
                if rng_state is not None:
                    torch.set_rng_state(rng_state)

            def save(done):
                saves.append((len(seen), loader.state_dict(), done, torch.get_rng_state()))

            save(done)
            for epoch in range(state["epoch"] if state else 0, EPOCHS):
                done = done if state and epoch == state["epoch"] and not state["finished"] else 0
                if hasattr(told, "set_epoch"):
                    told.set_epoch(epoch)
                if self.steps is not None and done >= self.steps:
                    continue
                batches = iter(loader)
                save(done)
                for batch in itertools.islice(batches, self.steps and self.steps - done):
                    seen.append(torch.as_tensor(batch).tolist())
                    save(done := done + 1)
                del batches
                save(done if self.steps else 0)
        return seen, saves


@pytest.mark.parametrize("number", range(EXAMPLES))
def test_a_run_that_is_cut_twice_equals_the_run_that_never_stopped(number):
    rng = random.Random(number)
    program = Program.draw(rng)
    whole, saves = program.run(None, 0, None)
    # A dataset in this process draws from the user's generator, which is the user's to restore.
    restores = rng.random() < 0.5 or issubclass(type(program.dataset()), GlobalGenerator)
    for _ in range(2):
        count, state, done, rng_state = rng.choice(saves)
        rest, saves = program.run(
            state, done if state["batch"] else 0, rng_state if restores else None
        )
        assert rest == whole[count:], f"{program} {count} {state['epoch']} {rest} {whole[count:]}"
        whole = rest
