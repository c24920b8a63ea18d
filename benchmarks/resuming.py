"""What a dataset's state costs while nobody asks for it, and how long a resume takes."""

import random
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter

import torch
from torch.utils import data

import aprefetch

from .measure import Table, interleave, ratio, timed


class ShuffleBuffer(data.IterableDataset):
    """Its state is 2,000 tokenised documents."""

    buffer = ()

    def state_dict(self):
        return {"buffer": list(self.buffer)}

    def load_state_dict(self, state):
        self.buffer = list(state["buffer"])

    def __iter__(self):
        rng = random.Random(0)
        self.buffer = self.buffer or [list(range(i, i + 256)) for i in range(2000)]
        for _ in range(16_000):
            slot = rng.randrange(2000)
            document, self.buffer[slot] = self.buffer[slot], list(range(256))
            yield torch.tensor(document)


def _read(kind, workers):
    for _ in kind(ShuffleBuffer(), 8, num_workers=workers):
        pass


def _first_batch(make, state):
    start = perf_counter()
    with make() as loader:
        if state is not None:
            loader.load_state_dict(state)
        next(batches := iter(loader))
        seconds = perf_counter() - start
        del batches
    return seconds


def resuming():
    rows = []
    for workers in (0, 2):
        kinds = {"PyTorch": data.DataLoader, "ours": aprefetch.DataLoader}
        times = interleave(
            {n: partial(timed, partial(_read, k, workers)) for n, k in kinds.items()}, 7
        )
        rows.append([workers, ratio(times["PyTorch"], times["ours"])])
    yield Table("An iterable with a large state, relative to PyTorch", ["Workers", "Speed"], rows)

    def on(ranks, workers=2):
        sampler = data.DistributedSampler(range(10**6), ranks, 0)
        return aprefetch.DataLoader(range(10**6), 100, sampler=sampler, num_workers=workers)

    list(islice(loader := on(2, 0), 4500))
    state = loader.state_dict()
    cases = {
        "From the start, on four ranks": (partial(on, 4), None),
        "Resumed at 90% on two ranks, as it was saved": (partial(on, 2), state),
        "Resumed at 90% on four ranks": (partial(on, 4), state),
    }
    times = interleave({name: partial(_first_batch, *case) for name, case in cases.items()}, 7)
    rows = [[name, f"{median(seconds) * 1e3:.0f}"] for name, seconds in times.items()]
    yield Table("Time to the first batch of a million shuffled samples", ["Case", "ms"], rows)
