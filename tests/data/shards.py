"""Shards that need no files. A shard is `(first, count)`, and its samples are those numbers."""

import asyncio
import os
import signal
import threading
from pathlib import Path

from torch.utils.data import IterableDataset


def cut(sizes, first=0):
    return [(first + sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def read(shard):
    yield from range(shard[0], sum(shard))


async def read_async(shard):
    for sample in read(shard):
        await asyncio.sleep(0)
        yield sample


def documents(shard):
    for sample in read(shard):
        yield [sample] * (sample % 7)


class Faults:
    """Fails once at each of some samples, in whichever process gets there."""

    def __init__(self, folder, samples, how="raises"):
        self.folder, self.samples, self.how = Path(folder), set(samples), how

    def __call__(self, sample):
        if sample in self.samples and not (mark := self.folder / str(sample)).exists():
            mark.touch()
            if self.how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.how == "hangs":
                threading.Event().wait()
            raise ConnectionError("the store went away")
        return sample

    def read(self, shard):
        yield from map(self, read(shard))


def flat(batches):
    return [sample for batch in batches for sample in batch.tolist()]


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return (sample for sample in self.inner)
