"""End worker processes without stranding a lock that they hold.

A worker is first *asked*, and stops before its next sample. If it is still there after a while it
is asked again, which raises inside the sample, so that its `with` and `finally` blocks run. Only
one that ignores both is killed, by a thread that nobody waits for.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from time import perf_counter

from . import process
from .threads import Jobs

GRACE = 0.75  # seconds in which a worker may finish its sample
_UNWINDING = 0.25
_STUCK = 5.0  # as long as PyTorch waits for a worker

_asked = [False]
_stragglers: set[BaseProcess] = set()


class Stopped(Exception):
    """The worker has been asked to stop."""


def listen() -> None:
    """In a worker: hear the requests. Nothing else uses SIGURG, which is ignored until now."""

    def hear(*_: object) -> None:
        if _asked[0]:
            signal.signal(signal.SIGURG, signal.SIG_IGN)
            raise KeyboardInterrupt
        _asked[0] = True

    _asked[0] = False
    if sys.platform != "win32":
        signal.signal(signal.SIGURG, hear)


def check() -> None:
    if _asked[0]:
        raise Stopped("the pass has ended")


def was_asked() -> bool:
    return _asked[0]


def ask(workers: Iterable[BaseProcess]) -> None:
    for worker in workers if sys.platform != "win32" else ():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if worker.pid is not None and worker.exitcode is None:
                os.kill(worker.pid, signal.SIGURG)


def still_running(workers: Iterable[BaseProcess], seconds: float) -> list[BaseProcess]:
    """Wait so long for some workers to end, and return those that have not."""
    deadline, left = perf_counter() + seconds, []
    for worker in workers:
        if wait([worker.sentinel], max(deadline - perf_counter(), 0)) or not worker.is_alive():
            worker.join()
        else:
            left.append(worker)
    return left


def force(workers: Iterable[BaseProcess]) -> None:
    """Unwind workers that have been asked, and see to it that they end."""
    ask(workers := list(workers))
    if stuck := still_running(workers, _UNWINDING):
        _stragglers.update(stuck)
        try:
            Jobs().spawn("reaper", lambda: _kill(still_running(stuck, _STUCK), stuck))
        except RuntimeError:  # no new threads while the interpreter exits
            _kill(stuck, stuck)


def end(worker: BaseProcess) -> None:
    """Unwind a worker that has been asked, and kill it if that takes long."""
    ask([worker])
    for stuck in still_running([worker], _UNWINDING):
        stuck.kill()
        stuck.join(GRACE)  # a hung disk can hold up even that


def _kill(workers: list[BaseProcess], done_with: list[BaseProcess]) -> None:
    for worker in workers:
        worker.kill()
        worker.join()
    _stragglers.difference_update(done_with)


def _kill_stragglers() -> None:
    for worker in _stragglers.copy():
        worker.kill()


process.child_resets.append(_stragglers.clear)
process.at_exit.append(_kill_stragglers)
