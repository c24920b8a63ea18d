"""Samplers and datasets that keep their place in all the usual ways. All can be pickled."""

import random

import numpy as np
import torch
from torch.utils import data

SIZE = 7


def shuffled(epoch, size=SIZE):
    return random.Random(epoch).sample(range(size), size)


def mine(samples):
    """Return this worker's share. Worker 0 has more than the others."""
    info = data.get_worker_info()
    return samples[info.id :: info.num_workers] if info else samples


class Told:
    """Its order follows `set_epoch`. It is a sampler, and the base of the datasets."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return shuffled(self.epoch)

    def __iter__(self):
        yield from self.order()


class Sized(Told):
    def __len__(self):
        return SIZE


class AdvancesAtItsEnd(Sized):
    def __iter__(self):
        yield from self.order()
        self.epoch += 1


class CountsPasses:
    def __init__(self):
        self.passes = 0

    def order(self):
        return shuffled(self.passes)

    def __iter__(self):
        self.passes += 1
        yield from self.order()


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def order(self):
        return self.rng.permutation(SIZE).tolist()

    def __iter__(self):
        yield from self.order()


class ShufflesInPlace(OwnGenerator):
    def __init__(self):
        self.rng, self.samples = random.Random(0), list(range(SIZE))

    def order(self):
        self.rng.shuffle(self.samples)
        return self.samples[:]


class SavesItsGenerator(OwnGenerator):
    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


class GlobalGenerator(Told):
    def order(self):
        return torch.randperm(SIZE).tolist()


class StartsAtTheLoad(Told):
    """A load moves the start of the next pass only."""

    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for sample in self.order()[self.at :]:
            self.at += 1
            yield sample

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.start, self.epoch = state["at"], state["epoch"]


class ShufflesOnceAndSkips(GlobalGenerator, StartsAtTheLoad):
    __iter__ = StartsAtTheLoad.__iter__


class RewindsAtItsEnd:
    """Nothing but its state says where it is."""

    def __init__(self):
        self.place = {"at": 0, "round": 0}

    def order(self):
        return shuffled(self.place["round"])

    def __iter__(self):
        while self.place["at"] < len(order := self.order()):
            self.place["at"] += 1
            yield order[self.place["at"] - 1]
        self.place = {"at": 0, "round": self.place["round"] + 1}

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = dict(state)


class SizedRewinds(RewindsAtItsEnd):
    def __len__(self):
        return SIZE


class Endless(RewindsAtItsEnd):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class Positionless(Told):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class OwnIterator(Told):
    def __iter__(self):
        self.left = self.order()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = list(state["left"])


class Cursor(OwnIterator):
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self


class StatefulIterator(Told):
    def __iter__(self):
        return Cursor(self.order())


KINDS = [
    *(Told, Sized, AdvancesAtItsEnd, CountsPasses, OwnGenerator, GlobalGenerator, StartsAtTheLoad),
    *(ShufflesOnceAndSkips, RewindsAtItsEnd, SizedRewinds, Endless, Positionless, OwnIterator),
    *(StatefulIterator, ShufflesInPlace, SavesItsGenerator),
]


def as_dataset(kind):
    name = f"{kind.__name__}Dataset"
    members = {"order": lambda self: mine(kind.order(self)), "__module__": __name__}
    globals()[name] = type(name, (kind, data.IterableDataset), members)
    return globals()[name]


ITERABLES = list(map(as_dataset, KINDS))


class Noisy:
    """A map-style dataset with a state."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index + 10 * int(self.rng.integers(1000))

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state["rng"]
