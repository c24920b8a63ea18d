"""Votes of all ranks, on a gloo group of their own, so that the trainer's group never sees them."""

import contextlib
import ctypes
import itertools
import os
import weakref
from collections import deque
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from . import process
from .ranks import place

_numbers = itertools.count()  # ranks first use their ballots in the same order
# Freeing a group waits for its votes, and another rank may never cast its own.
_groups: list[tuple["weakref.ref[Ballot]", int, Any, deque["Vote"]]] = []


class Vote:
    """The least of each number, over all ranks."""

    def __init__(self, group: Any, numbers: list[int]) -> None:
        self._numbers, options = np.array(numbers, np.int64), dist.AllreduceOptions()
        self._tensor = torch.from_numpy(self._numbers)
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MIN)
        self._work = group.allreduce([self._tensor], options)

    def wait(self, seconds: float) -> bool:
        """Return whether the vote is over."""
        if seconds and not self._work.is_completed():
            with contextlib.suppress(RuntimeError):
                self._work.wait(timedelta(seconds=seconds))
        return bool(self._work.is_completed())

    def result(self) -> list[int]:
        try:
            self._work.wait()
        except RuntimeError as error:
            raise RuntimeError(
                "equal_steps has lost another rank, which has died or stopped answering"
            ) from error
        return self._numbers.tolist()  # type: ignore[no-any-return]


class Ballot:
    """One loader's votes. Those of different ranks meet in the order in which they are cast."""

    def __init__(self) -> None:
        self.passes = 0  # that have voted
        self._group: Any = None
        self._votes: deque[Vote] = deque()

    def cast(self, numbers: list[int]) -> Vote:
        """The first waits for the other ranks."""
        if self._group is None:
            _groups[:] = [each for each in _groups if not _is_spent(*each)]
            c10d: Any = dist
            store = c10d.group.WORLD.get_group_store()
            store = c10d.PrefixStore(f"aprefetch/{next(_numbers)}", store)
            self._group = dist.ProcessGroupGloo(store, *place(), dist.default_pg_timeout)
            _groups.append((weakref.ref(self), os.getpid(), self._group, self._votes))
        while self._votes and self._votes[0].wait(0):
            self._votes.popleft()
        self._votes.append(Vote(self._group, numbers))
        return self._votes[-1]


def _is_spent(owner: "weakref.ref[Ballot]", pid: int, _: Any, votes: deque[Vote]) -> bool:
    return owner() is None and pid == os.getpid() and all(vote.wait(0) for vote in votes)


def _keep_unfinished() -> None:
    if not all(vote.wait(0.1) for *_, votes in _groups for vote in votes):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_groups))  # or the exit would wait for them


process.at_exit.append(_keep_unfinished)
