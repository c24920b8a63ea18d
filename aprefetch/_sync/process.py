"""What happens to running streams and their workers when the process forks, exits or is killed.

A forked child has one thread, and a copy of every lock, descriptor and finalizer. It must touch
nothing that the parent still uses, and wait for nothing that only the parent's threads can give.
"""

import atexit
import functools
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.util  # its exit hook kills workers; ours, registered later, runs first
import os
import signal
import threading
from _thread import start_new_thread
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

import numpy as np

from .._torch_private import unlock_default_generator
from . import threads

_EXIT_WAIT = 1.2  # seconds
_PARENT_POLL = 0.2


class Service(Protocol):
    """Something with threads of its own."""

    def _abort(self) -> None:
        """Tell every thread to stop, without waiting."""

    def _in_forked_child(self) -> None:
        """Forget the parent's threads and locks, touching nothing that the parent shares."""


services: WeakSet[Service] = WeakSet()
workers: WeakSet[multiprocessing.process.BaseProcess] = WeakSet()
child_resets: list[Callable[[], None]] = [threads.running.clear]  # for module-level state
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


def start_worker(worker: multiprocessing.process.BaseProcess) -> None:
    """Start a process of ours, with the same care on any thread."""
    try:
        _forking.worker = True
        worker.start()
    finally:
        vars(_forking).pop("worker", None)
    workers.add(worker)


def _before_fork() -> None:
    # Until the child has let go of the wakeup descriptor, its signals would reach our loop.
    if isinstance(threading.current_thread(), threads.OurThread) or hasattr(_forking, "worker"):
        _forking.parent = os.getpid()
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _restore_signals() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    vars(_forking).pop("worker", None)
    if hasattr(_forking, "mask"):
        signal.set_wakeup_fd(-1)
        _watch(os.getpid(), _forking.parent, None)  # it may be the worker of a hidden loader
        _unlock_rngs()
        _restore_signals()
    # After a bare os.fork(), multiprocessing would kill the parent's workers at this one's exit.
    getattr(multiprocessing.process, "_children", set()).difference_update(workers)
    for reset in child_resets:
        reset()
    for service in list(services):
        service._in_forked_child()


def _unlock_rngs() -> None:
    # The step may have been inside a random op, which holds its generator's lock and not the GIL.
    # A worker would wait for that lock for ever, as soon as it seeds itself.
    unlock_default_generator()
    np.random.get_bit_generator().lock._at_fork_reinit()  # type: ignore[attr-defined]


def _at_exit() -> None:
    for service in list(services):
        service._abort()
    threads.join(threads.running.copy(), _EXIT_WAIT, warn=False)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_restore_signals, after_in_child=_in_child
    )
