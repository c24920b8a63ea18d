"""Keep a forked child from freeing anything whose destructor calls CUDA.

In a child forked after CUDA started every CUDA call fails, and a failure in a destructor aborts
the process. Events, pinned memory that has been copied, and device memory that was given to
`record_stream` all have such destructors. A child frees more than it seems to: CPython drops the
other threads' locals at the fork, and the collector later finds the parent's cyclic garbage.

Invariant: each such object that we make or hand out is passed to `protect`, and a child holds
every protected object for ever.
"""

import ctypes
import threading
from collections.abc import Iterable
from typing import Any
from weakref import ref

from torch import Tensor

from .._sync import process

_protected: set[ref[Any]] = set()  # not a WeakSet, which cannot be read while another thread adds
_held_for_fork: dict[int, list[Any]] = {}  # by forking thread


def protect(value: Any) -> None:
    _protected.add(ref(value, _protected.discard))


def protect_memory(tensors: Iterable[Tensor]) -> None:
    """Protect dense tensors' storages, which live as long as any view of them."""
    for tensor in tensors:
        protect(tensor.untyped_storage())


def _hold() -> None:
    _held_for_fork[threading.get_ident()] = [weak() for weak in _protected.copy()]


def _let_go() -> None:
    _held_for_fork.pop(threading.get_ident(), None)


def _hold_for_ever() -> None:
    held = [*_held_for_fork.values(), [weak() for weak in _protected.copy()]]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # a module's globals would go at exit
    _held_for_fork.clear()


process.before_forks.append(_hold)
process.after_forks.append(_let_go)
process.child_resets.insert(0, _hold_for_ever)  # before the others let go of anything
