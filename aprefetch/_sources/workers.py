"""Watch a DataLoader's worker processes: notice one that dies, and end those that are stuck.

Off the main thread PyTorch notices a dead worker only after 5 s, and it never ends a stuck one
while a fetch waits for it. So a thread sleeps on the workers' sentinels from the moment they start.

Invariant: once `shut_down` returns, every worker has ended or is about to be killed, but for a
loader's healthy persistent ones.
"""

import contextlib
import multiprocessing
import multiprocessing.queues
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any

from .._sync import process, stopping
from .._sync.stopping import GRACE
from .._sync.threads import Jobs
from .._sync.waiting import Condition, sleep_until
from .._torch_private.loaders import WorkerPool, on_new_fetcher, owns_workers
from .traits import is_iterable, reads_batches

PERSISTENT_GRACE = (
    1.4  # seconds; such workers are worth keeping, so they get all that can be spared
)
_SETTLE = 0.05  # PyTorch tells a worker to leave just before it notes that it did
_STARTING_POLL = 0.005  # for new workers
_POLL = 1.0  # for an end of the pass whose alarm was lost to an exception

_starting = [threading.Lock()]
process.child_resets.append(lambda: _starting.__setitem__(0, threading.Lock()))


@contextlib.contextmanager
def one_start_at_a_time(*, skip: bool = False) -> Iterator[None]:
    """Keep one loader's workers from inheriting the pipes that report another's exits."""
    lock = _starting[0]
    acquired = not skip and lock.acquire(timeout=1)  # the other loader may be stuck
    try:
        yield
    finally:
        if acquired:
            lock.release()


class WatchedContext(BaseContext):
    """A loader's multiprocessing context, which reports its workers before they start.

    `iter()` may wait for the workers, so afterwards would be too late.
    """

    def __init__(self, context: Any, watch: Callable[[WorkerPool], None]) -> None:
        self._context = context or multiprocessing
        self._watch = watch
        self._pool: WorkerPool | None = None
        self.Queue, self.Event = self._context.Queue, self._context.Event  # type: ignore[method-assign]

    def get_context(self, method: Any = None) -> Any:
        return self._context.get_context(method)

    def Process(self, *, target: Callable[..., None], **options: Any) -> Any:
        pool = WorkerPool.behind(sys._getframe(1).f_locals.get("self"))
        if pool is not None and (self._pool is None or self._pool.iterator is not pool.iterator):
            self._pool = pool
            self._watch(pool)
        worker = self._context.Process(target=partial(_run_worker, target), **options)
        worker.start = partial(_start, worker, self._context)
        return worker


def _start(worker: Any, context: Any) -> None:
    del worker.start
    process.start_worker(worker, context)


def _run_worker(target: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    process.exit_with_parent()
    stopping.listen()
    on_new_fetcher(_make_stoppable)
    with contextlib.suppress(KeyboardInterrupt):
        target(*args, **kwargs)
    for queue in args if stopping.was_asked() else ():
        if isinstance(queue, multiprocessing.queues.Queue):
            queue.cancel_join_thread()  # nobody reads what is left


def _make_stoppable(fetcher: Any) -> None:
    stopping.listen()  # a persistent worker begins another pass
    if not is_iterable(fetcher.dataset):
        fetcher.dataset = _Stoppable(fetcher.dataset)
    elif fetcher.auto_collation:  # it takes a sample for each index, and counts them afterwards
        fetcher.fetch = lambda indices: type(fetcher).fetch(fetcher, _Checked(indices))


class _Stoppable:
    """A map-style dataset that gives no more samples once its worker has been asked to stop."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        stopping.check()
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__":
            stopping.check()
            if not reads_batches(self._dataset):
                return None
        return getattr(self._dataset, name)


class _Checked(list[Any]):
    """Indices that stop coming once the worker has been asked to stop."""

    def __iter__(self) -> Iterator[Any]:
        for index in super().__iter__():
            stopping.check()
            yield index


class Supervisor:
    """The thread that watches one pool of workers for one reader."""

    def __init__(self, pool: WorkerPool, is_done: Callable[[], bool], jobs: Jobs) -> None:
        self.pool = pool
        self.failure: str | None = None  # set before the workers are killed
        self.reading = True  # the reader may be waiting for a worker
        self._is_done = is_done
        self._starting = True
        self._alarm, self._raise_alarm = multiprocessing.Pipe(duplex=False)
        self._shut = False  # the reader has finished with the workers
        self._shutting = Condition()
        self.job = jobs.spawn("worker supervisor", self._supervise)

    def started(self) -> None:
        self.pool.take_from_sigchld()
        self._starting = False

    def begin_read(self) -> bool:
        self.reading = True
        return not self.failure

    def explains(self, error: Exception) -> bool:
        """Tell whether a read's error comes from a worker's death, or from our killing it."""
        self.reading = False
        broken = isinstance(error, EOFError | ConnectionError | FileNotFoundError)
        if broken or any(each.exitcode for each in self.pool.processes()):  # we may not know yet
            self._wait_for_thread(perf_counter() + GRACE)
        return self.failure is not None

    def end_pass(self) -> None:
        """Start the grace period. Any thread may call this, any number of times."""
        with contextlib.suppress(OSError):
            if not self._alarm.poll():
                self._raise_alarm.send_bytes(b"")

    def shut_down(self, loader: Any) -> None:
        self.reading = False
        self.end_pass()
        try:
            exited = wait([worker.sentinel for worker in self.pool.processes()], 0)
            if not self.pool.persistent or self.failure or exited:
                if self.failure:
                    self._wait_for_thread()
                self.pool.shut_down(loader)
        finally:
            self._shut = True
            self._shutting.notify()
            self._wait_for_thread()
        if self.failure:  # perhaps only now
            self.pool.shut_down(loader)

    def _wait_for_thread(self, deadline: float | None = None) -> None:
        sleep_until(self.job.ended, lambda: self.job.done, deadline)

    def _supervise(self) -> None:
        failure, since = self._wait_for_death(), perf_counter()
        if failure is None and self.pool.persistent and self._is_shut_by(since + GRACE):
            return
        stopping.ask(self.pool.processes())
        patience = PERSISTENT_GRACE if self.pool.persistent else GRACE
        if failure is None and self._is_shut_by(since + patience):
            return
        self.failure = failure or "the DataLoader's workers were stuck when the pass ended"
        if failure is not None:
            time.sleep(_SETTLE)  # two signals at once arrive as one
        stopping.force(self.pool.processes())
        self.pool.give_up(lambda: self.reading)

    def _is_shut_by(self, deadline: float) -> bool:
        return sleep_until(self._shutting, lambda: self._shut, deadline)

    def _wait_for_death(self) -> str | None:
        """Describe the first worker to die while needed; return None if the pass ends first."""
        gone: set[BaseProcess] = set()
        while not self._is_done():
            timeout = _STARTING_POLL if self._starting else _POLL
            self.pool.take_from_sigchld()
            process.workers.update(workers := self.pool.processes())
            watched = {worker.sentinel: worker for worker in workers if worker not in gone}
            ready = wait([self._alarm, *watched], timeout)
            if ready and wait([self._alarm], _SETTLE):
                break
            for sentinel in watched.keys() & set(ready):
                gone.add(worker := watched[sentinel])
                if self.pool.needs(worker):
                    return describe_death(worker)
        return None


def describe_death(worker: BaseProcess) -> str:
    code = worker.exitcode
    how = "" if code is None else f" with code {code}"
    if code is not None and code < 0:
        how = f" on signal {-code} ({signal.strsignal(-code)})"
        if -code == 9:  # SIGKILL, which Windows does not name
            how += "; the system does that when memory runs out"
        elif sys.platform != "win32" and -code == signal.SIGBUS:
            how += "; shared memory (/dev/shm) may be full"
    return f"DataLoader worker (pid {worker.pid}) exited unexpectedly{how}"


@contextlib.contextmanager
def workers_released(error: BaseException) -> Iterator[None]:
    """After the block, clear the frames of a traceback that would keep DataLoader workers alive.

    That may wait for the workers. Other frames keep their locals, for a debugger.
    """
    frames = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__)
        # Ours may still be running, and a copy of their locals would hold the error.
        if not frame.f_globals.get("__name__", "").startswith("aprefetch.")
        and any(map(owns_workers, list(frame.f_locals.values())))
    ]
    del error
    yield
    for frame in frames:
        with contextlib.suppress(RuntimeError):  # the frame is still running
            frame.clear()
        _ = frame.f_locals  # before 3.13 this is a copy, which a read brings up to date
