"""Votes of all ranks, on a gloo group of their own, so that the trainer's group never sees them."""

import contextlib
import ctypes
import itertools
import os
import time
import weakref
from collections import deque
from collections.abc import Callable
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
# A vote that nobody waits for may meet its match only in the next pass, hours later.
_FOR_EVER = timedelta(days=20)
_SLICE = 0.1  # seconds, between two looks for a signal or an interruption
_LOST = "equal_steps has lost another rank, which has died or stopped answering"


class Vote:
    """The least of each number, over all ranks."""

    def __init__(self, group: Any, numbers: list[int]) -> None:
        self._numbers, options = np.array(numbers, np.int64), dist.AllreduceOptions()
        self._tensor = torch.from_numpy(self._numbers)
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MIN)
        options.timeout = _FOR_EVER
        self._work = group.allreduce([self._tensor], options)

    def wait(self, seconds: float) -> bool:
        """Return whether the vote is over."""
        if seconds and not self._work.is_completed():
            with contextlib.suppress(RuntimeError):
                self._work.wait(timedelta(seconds=seconds))
        return bool(self._work.is_completed())

    def wait_for_ranks(self, is_interrupted: Callable[[], bool]) -> bool:
        """Return whether the vote is over, or raise after PyTorch's default timeout."""
        due = time.monotonic() + dist.default_pg_timeout.total_seconds()
        while not self.wait(_SLICE):
            if is_interrupted():
                return False
            if time.monotonic() > due:
                raise RuntimeError(_LOST)
        return True

    def result(self) -> list[int]:
        try:
            self._work.wait()
        except RuntimeError as error:
            raise RuntimeError(_LOST) from error
        return self._numbers.tolist()  # type: ignore[no-any-return]


class Ballot:
    """One loader's votes. Those of different ranks meet in the order in which they are cast."""

    def __init__(self) -> None:
        self._passes = 0
        self._group: Any = None
        self._votes: deque[Vote] = deque()

    def begin_pass(self) -> int:
        """Return its number. The first waits for the other ranks."""
        if self._group is None:
            _groups[:] = [each for each in _groups if not _is_spent(*each)]
            c10d: Any = dist
            store = c10d.group.WORLD.get_group_store()
            store = c10d.PrefixStore(f"aprefetch/{next(_numbers)}", store)
            self._group = dist.ProcessGroupGloo(store, *place(), dist.default_pg_timeout)
            _groups.append((weakref.ref(self), os.getpid(), self._group, self._votes))
        self._passes += 1
        return self._passes

    def cast(self, numbers: list[int]) -> Vote:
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
