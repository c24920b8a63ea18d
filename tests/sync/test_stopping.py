"""Busy workers stop between samples, or unwind, so no lock of theirs stays held."""

import multiprocessing
import signal
import threading

import pytest
from torch.utils import data

import aprefetch

from ..helpers import PATIENCE

pytestmark = pytest.mark.fork
READERS = pytest.mark.parametrize(
    "make",
    [
        lambda *a, **o: aprefetch.stream(data.DataLoader(*a, num_workers=1, **o), "cpu"),
        lambda *a, **o: aprefetch.DataLoader(*a, num_workers=1, **o),
    ],
)


class Locked:
    """From the sample `slow_from` on, each waits for `pause` seconds under a shared lock."""

    def __init__(self, slow_from, pause):
        self.slow_from, self.pause = slow_from, pause
        self.lock, self.inside = multiprocessing.Lock(), multiprocessing.Event()
        self.begun, self.ended = multiprocessing.Value("i"), multiprocessing.Value("i")

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        with self.lock:
            self.begun.value += 1
            if index >= self.slow_from:
                self.inside.set()
                threading.Event().wait(self.pause)
            self.ended.value += 1
        return index


class LockedStream(Locked, data.IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(4000))


def close_while_busy(batches, dataset):
    next(iterator := iter(batches))
    assert dataset.inside.wait(PATIENCE)
    iterator.close()


@READERS
@pytest.mark.parametrize("wrap", [Locked, LockedStream, "subset"])
def test_a_worker_finishes_its_sample_and_not_its_batch(make, wrap):
    dataset = (Locked if wrap == "subset" else wrap)(1000, 0.02)
    given = data.Subset(dataset, range(4000)) if wrap == "subset" else dataset
    close_while_busy(make(given, 1000), dataset)
    assert dataset.begun.value == dataset.ended.value < 2000
    assert not multiprocessing.active_children()


@READERS
def test_a_stuck_worker_unwinds(make):
    dataset = Locked(1, None)
    close_while_busy(make(dataset), dataset)
    assert dataset.lock.acquire(timeout=PATIENCE)


@pytest.mark.slow
@READERS
def test_the_reaper_kills_a_deaf_worker_after_closing_has_returned(make):
    dataset = Locked(1, None)
    deaf = make(dataset, worker_init_fn=lambda _: signal.pthread_sigmask(0, [signal.SIGURG]))
    close_while_busy(deaf, dataset)
    (worker,) = multiprocessing.active_children()
    (reaper,) = [each for each in threading.enumerate() if each.name == "aprefetch reaper"]
    reaper.join(PATIENCE)
    assert worker.exitcode == -signal.SIGKILL
