"""Datasets that the loader's tests share. All can be pickled."""

import multiprocessing
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def rng_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Augmented:
    """Each sample is its index, and a draw from each global RNG."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, *draws()


class Counting(Augmented):
    """Counts, across forks, how often each sample is read."""

    def __init__(self, length):
        super().__init__(length)
        self.counts = multiprocessing.Array("i", length)

    def __getitem__(self, index):
        with self.counts.get_lock():
            self.counts[index] += 1
        return super().__getitem__(index)


class Sharded(IterableDataset):
    """Worker `w` of `n` yields `w`, `w + n`, ..., and worker 0 has more than the others."""

    def __init__(self, length):
        self.length = length

    def share(self):
        info = get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return range(first, self.length // (1 + bool(first)), step)

    def __iter__(self):
        yield from self.share()


class Stateful(Sharded):
    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for index in self.share()[self.at :]:
            self.at += 1
            yield index

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def rows(batches):
    """Return batches of tensors, or of lists of them, as plain lists."""
    return [b.tolist() if torch.is_tensor(b) else [part.tolist() for part in b] for b in batches]
