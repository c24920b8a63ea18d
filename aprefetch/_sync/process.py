"""What happens to running streams and their workers when the process forks, exits or is killed.

A forked child has one thread, and a copy of every lock, descriptor and finalizer. It must touch
nothing that the parent still uses, and wait for nothing that only the parent's threads can give.
"""

import atexit
import contextlib
import functools
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.util  # its exit hook kills workers; ours, registered later, runs first
import os
import signal
import sys
import threading
from _thread import start_new_thread
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakMethod, WeakSet

import numpy as np
import torch

from . import overlap, threads

_EXIT_WAIT = 1.2  # seconds
_PARENT_POLL = 0.2


class Service(Protocol):
    """Something with threads of its own."""

    def abort(self) -> None:
        """Tell every thread to stop, without waiting."""

    def in_forked_child(self) -> None:
        """Forget the parent's threads and locks, touching nothing that the parent shares."""


class Hooks:
    """A `Service` made of two methods, for a public class. Their object must hold it."""

    def __init__(self, abort: Callable[[], None], in_forked_child: Callable[[], None]) -> None:
        self._abort, self._reset = WeakMethod(abort), WeakMethod(in_forked_child)
        services.add(self)

    def abort(self) -> None:
        if (abort := self._abort()) is not None:
            abort()

    def in_forked_child(self) -> None:
        if (reset := self._reset()) is not None:
            reset()


services: WeakSet[Service] = WeakSet()
workers: WeakSet[multiprocessing.process.BaseProcess] = WeakSet()
# For module-level state.
before_forks: list[Callable[[], None]] = []
after_forks: list[Callable[[], None]] = []  # in the parent
at_exit: list[Callable[[], None]] = []
child_resets: list[Callable[[], None]] = [threads.running.clear, overlap.reset_in_forked_child]
_forking = threading.local()


def exit_with_parent() -> None:
    """End this worker when the process that started it has gone, under any start method.

    PyTorch's own watch misses a worker that is busy, stuck, blocked on a full pipe, or the child
    of a fork server.
    """
    parent = multiprocessing.parent_process()
    _watch(os.getpid(), os.getppid(), None if parent is None else parent.sentinel)


@functools.cache  # by `pid`: once per process
def _watch(pid: int, ppid: int, sentinel: int | None) -> None:
    # Neither sign is enough. The parent's later forks keep the sentinel open, and under a fork
    # server `ppid` is the server.
    def watch() -> None:
        sentinels = [] if sentinel is None else [sentinel]
        while os.getppid() == ppid and not multiprocessing.connection.wait(sentinels, _PARENT_POLL):
            pass
        os._exit(1)

    start_new_thread(watch, ())


def start_worker(worker: multiprocessing.process.BaseProcess, context: Any) -> None:
    """Start a process, with the same care on any thread.

    A step inside a random op holds its generator's lock, and a child forked then would wait for
    that lock for ever. So a thread of ours forks only while its consumer stands still.
    """
    forks = context.get_start_method() == "fork"
    with overlap.consumer_paused() if forks else contextlib.nullcontext():
        try:
            _forking.worker = True
            worker.start()
        finally:
            vars(_forking).pop("worker", None)
    workers.add(worker)


def _before_fork() -> None:
    for prepare in before_forks:
        prepare()
    # Until the child has let go of the wakeup descriptor, its signals would reach our loop.
    if isinstance(threading.current_thread(), threads.OurThread) or hasattr(_forking, "worker"):
        _forking.parent = os.getpid()
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # This waits for any other thread's draw, and keeps the GIL, which freeing it would not.
        _forking.state = torch.default_generator.get_state()


def _in_parent() -> None:
    _restore_signals()
    for finish in after_forks:
        finish()


def _restore_signals() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    vars(_forking).pop("worker", None)
    if hasattr(_forking, "mask"):
        signal.set_wakeup_fd(-1)
        _watch(os.getpid(), _forking.parent, None)  # it may be the worker of a hidden loader
        np.random.get_bit_generator().lock._at_fork_reinit()  # type: ignore[attr-defined]
        _restore_signals()
    # After a bare os.fork(), multiprocessing would kill the parent's workers at this one's exit.
    getattr(multiprocessing.process, "_children", set()).difference_update(workers)
    for reset in child_resets:
        reset()
    for service in list(services):
        service.in_forked_child()


def _at_exit() -> None:
    for service in list(services):
        service.abort()
    threads.join(threads.running.copy(), _EXIT_WAIT, warn=False)
    for finish in at_exit:
        finish()


atexit.register(_at_exit)
if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
