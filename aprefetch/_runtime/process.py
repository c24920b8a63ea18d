"""What happens to running streams when the process forks or exits."""

import atexit
import contextlib
import ctypes
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.util  # its exit hook kills workers; ours, registered later, runs first
import os
import signal
import sys
import threading
from _thread import start_new_thread
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

from . import threads

_EXIT_WAIT = 1.2  # seconds


class Resident(Protocol):
    def _abort(self) -> None:
        """Tell every thread to stop, without waiting."""

    def _in_forked_child(self) -> None:
        """Forget the parent's threads and locks, touching nothing that the parent shares."""


residents: WeakSet[Resident] = WeakSet()
workers: WeakSet[multiprocessing.process.BaseProcess] = WeakSet()
child_resets: list[Callable[[], None]] = [threads.running.clear]  # for module-level state
_forking = threading.local()


def exit_with(parent: int) -> None:
    """End this worker when a descriptor that stands for its parent becomes readable.

    PyTorch's own watch misses a worker that is busy, stuck, or blocked on a full pipe.
    """

    def watch() -> None:
        multiprocessing.connection.wait([parent])
        os._exit(1)

    start_new_thread(watch, ())


def _before_fork() -> None:
    # Until the child has let go of the wakeup descriptor, its signals would reach our loop.
    if isinstance(threading.current_thread(), threads.OurThread):
        _forking.parent = os.getpid()
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _restore_signals() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    if hasattr(_forking, "mask"):
        signal.set_wakeup_fd(-1)
        with contextlib.suppress(AttributeError, OSError):  # Linux 5.3 and later
            exit_with(os.pidfd_open(_forking.parent))
        _restore_signals()
    # After a bare os.fork(), multiprocessing would kill the parent's workers at this one's exit.
    getattr(multiprocessing.process, "_children", set()).difference_update(workers)
    for reset in child_resets:
        reset()
    for resident in list(residents):
        resident._in_forked_child()


def _at_exit() -> None:
    for resident in list(residents):
        resident._abort()
    threads.join(list(threads.running), _EXIT_WAIT, warn=False)
    if threads.running and sys.platform == "linux":
        _park_instead_of_aborting()


def _park_instead_of_aborting() -> None:
    # Before 3.14, CPython ends a daemon thread that asks for the GIL during finalization by
    # unwinding its stack. Inside torch that calls std::terminate, so make that sleep instead.
    with contextlib.suppress(OSError, AttributeError):
        set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
        set_terminate(ctypes.CDLL(None).pause)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_restore_signals, after_in_child=_in_child
    )
