"""`SharedList`, and what the loader says of its workers' memory."""

import copy
import os
import pickle
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from aprefetch import DataLoader, SharedList
from aprefetch._loader.workers import memory
from aprefetch._observe.machine import anonymous_memory

ITEMS = [("a/1.jpg", 3), {"boxes": [1.5]}, None, "", b"x" * 100_000]
MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_it_reads_as_a_list_does():
    shared = SharedList(iter(ITEMS))
    for each in (shared, copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        assert list(each) == ITEMS == each == shared != ITEMS[1:]
        assert each[::-2] == ITEMS[::-2] and None in each
        assert [each[n] for n in (-5, np.int64(1), torch.tensor(2))] == ITEMS[:3]
    shared[1]["boxes"].clear()
    assert shared[1] == ITEMS[1] and not SharedList([])
    for index in (5, -6):
        with pytest.raises(IndexError):
            shared[index]
    with pytest.raises(TypeError):
        shared[0] = 1
    with pytest.raises(TypeError, match="item 1 cannot be pickled"):
        SharedList([0, threading.Lock()])


def test_a_row_of_a_tensor_is_kept_without_the_others():
    rows = SharedList(table := torch.rand(200, 50))
    assert rows[7].equal(table[7]) and len(pickle.dumps(rows)) < 3 * table.nbytes


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_workers_read_it(context):
    loader = data.DataLoader(
        SharedList(range(9)), 9, num_workers=1, multiprocessing_context=context
    )
    assert next(iter(loader)).tolist() == list(range(9))


class Records:
    """A sample reads a twentieth of the records, and gives the worker's memory."""

    def __init__(self, kind):
        self.labels, self.paths = [0, 1], kind([(f"{n:>200}", n) for n in range(400_000)])

    def __len__(self):
        return 21

    def __getitem__(self, index):
        assert all(self.paths[n][0] for n in range(max(index - 1, 0) * 20_000, index * 20_000))
        return anonymous_memory(os.getpid())


@on_linux
@pytest.mark.fork
def test_a_worker_does_not_copy_it():
    def growth(kind):
        first, *_, last = loader = DataLoader(Records(kind), None, num_workers=1)
        assert loader.stats().worker_memory[0] > 0 and "anonymous memory" in str(loader.stats())
        return last - first, loader.stats().advice

    (copied, _), (shared, advice) = growth(list), growth(SharedList)
    assert shared < copied / 10 and "SharedList" not in advice


@pytest.mark.parametrize(
    ("growth", "free", "expected"),
    [
        ([100, 200, 300], 250, True),
        ([0, 1000, 2000], 4000, True),
        ([100, 200, 300], 9000, False),
        ([300, 300, 300], 10, False),
        ([0, 300], 10, False),
        ([1, 2, 3], 1, False),
    ],
)
def test_only_growth_towards_the_limit_counts(growth, free, expected):
    assert memory.is_running_out([MIB * each for each in growth], MIB * free) == expected


def test_the_warning_comes_once_and_names_the_largest_container(monkeypatch):
    monkeypatch.setattr(memory, "_LOOK_EVERY", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 500 * MIB)
    dataset, watch, vitals = data.Subset(Records(list), [0]), memory.MemoryWatch(), [0] * 5
    watch.follow([memory.Gauge(0, vitals)])
    assert watch.advice(dataset) is None
    with pytest.warns(
        RuntimeWarning, match=r"dataset\.dataset\.paths, with 400,000.*SharedList"
    ) as seen:
        for vitals[memory.MEMORY] in range(0, 900 * MIB, 50 * MIB):
            watch.look(dataset)
    assert len(seen) == 1 and "SharedList" in watch.advice(dataset)
    assert watch.advice(range(9)) is None
