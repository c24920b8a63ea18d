"""Watch a DataLoader's worker processes: notice one that dies, and end those that are stuck."""

import contextlib
import multiprocessing
import signal
import threading
from collections.abc import Iterator
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from .._torch_private import WorkerPool
from . import process
from .threads import Crew

_GRACE = 0.75  # seconds that workers get to finish their batch once the pass has ended
_PERSISTENT_GRACE = 1.4  # these are worth keeping, so they get all that closing can spare
_SETTLE = 0.05  # PyTorch tells a worker to leave just before it notes that it did

_starting = [threading.Lock()]
process.child_resets.append(lambda: _starting.__setitem__(0, threading.Lock()))


@contextlib.contextmanager
def one_start_at_a_time() -> Iterator[None]:
    """Keep one loader's workers from inheriting the pipes that report another's exits."""
    lock = _starting[0]
    acquired = lock.acquire(timeout=1)  # the other loader may be stuck
    try:
        yield
    finally:
        if acquired:
            lock.release()


class Supervisor:
    def __init__(self, pool: WorkerPool, crew: Crew) -> None:
        self.failure: str | None = None  # set before the workers are killed
        self.reading = True  # the producer may be waiting for a worker
        self._pool = pool
        self._alarm, self._raise_alarm = multiprocessing.Pipe(duplex=False)
        self._pass_over = threading.Event()
        self._let_go = threading.Event()
        process.workers.update(pool.processes)
        crew.spawn("worker supervisor", self._supervise)

    def end_pass(self) -> None:
        """Start the grace period. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._raise_alarm.send_bytes(b"")

    def wait_for_verdict(self) -> None:
        """Give a worker that may be dying the time to be noticed."""
        self._let_go.wait(_GRACE)

    def shut_down(self, loader: Any) -> None:
        """Leave no worker but a loader's healthy persistent ones."""
        self.reading = False
        self.end_pass()
        try:
            if not self._pool.persistent or self.failure or self._exited():
                if self.failure:
                    self._let_go.wait()
                self._pool.shut_down(loader)
        finally:
            self._pass_over.set()
            self._let_go.wait()
        if self.failure:  # perhaps only now
            self._pool.shut_down(loader)

    def _supervise(self) -> None:
        try:
            failure = self._wait_for_death()
            grace = _PERSISTENT_GRACE if self._pool.persistent else _GRACE
            if failure is None and not self._pass_over.wait(grace):
                failure = "the DataLoader's workers were stuck when the pass ended"
            if failure is not None:
                self.failure = failure
                self._pool.kill(lambda: self.reading)
        finally:
            self._let_go.set()

    def _wait_for_death(self) -> str | None:
        """Describe the first worker to die while needed; return None if the pass ends first."""
        watched = {worker.sentinel: worker for worker in self._pool.processes}
        while self._alarm not in (ready := wait([self._alarm, *watched])):
            if wait([self._alarm], _SETTLE):
                break
            for sentinel in watched.keys() & set(ready):
                if self._pool.needs(worker := watched.pop(sentinel)):
                    return _describe_death(worker)
        return None

    def _exited(self) -> bool:
        return bool(wait([worker.sentinel for worker in self._pool.processes], 0))


def _describe_death(worker: BaseProcess) -> str:
    code = worker.exitcode
    how = "" if code is None else f" with code {code}"
    if code is not None and code < 0:
        how = f" on signal {-code} ({signal.strsignal(-code)})"
        if -code == signal.SIGKILL:
            how += "; the system does that when memory runs out"
        elif -code == signal.SIGBUS:
            how += "; shared memory (/dev/shm) may be full"
    return f"DataLoader worker (pid {worker.pid}) exited unexpectedly{how}"
