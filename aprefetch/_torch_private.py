"""Every use of PyTorch's private API. Each has a fallback that is slower or notices less."""

import contextlib
import ctypes
import importlib
import os
import pickle
import re
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


_PYTREE_NODES = _find("torch.utils._pytree", "SUPPORTED_NODES") or {}
_COLLATE_RULES = _find("torch.utils.data._utils.collate", "default_collate_fn_map") or {}
_STOCK_RULES: dict[type, Any] = {
    torch.Tensor: _find("torch.utils.data._utils.collate", "collate_tensor_fn"),
    np.ndarray: _find("torch.utils.data._utils.collate", "collate_numpy_array_fn"),
}
_WORKER_MODULE = _find("torch.utils.data._utils", "worker")
_WORKER_INFO = _find("torch.utils.data._utils.worker", "WorkerInfo")
ITERATION_METHODS = ("_get_iterator", "_index_sampler", "_auto_collation")  # of a DataLoader
_PIN = _find("torch.utils.data._utils.pin_memory", "pin_memory")
_FORGET_PIDS = _find("torch.utils.data._utils.signal_handling", "_remove_worker_pids")
_LOADER_ITERATOR = _find("torch.utils.data.dataloader", "_BaseDataLoaderIter") or ()
_MODE_STACK = _find("torch.overrides", "_get_current_function_mode_stack")
_DEVICE_MODE = _find("torch.utils._device", "DeviceContext")
# Looked up for every batch, so not behind a call. The flag is true while the profiler runs.
PROFILER_STATE, PROFILER_FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"


def pytree_parts(value: Any) -> tuple[Sequence[Any], Callable[[Iterable[Any]], Any]] | None:
    """Return a registered pytree type's children, and a function that rebuilds it from others."""
    registration = _PYTREE_NODES.get(type(value))
    if registration is None:
        return None
    children, context = registration.flatten_fn(value)
    return list(children), lambda replaced: registration.unflatten_fn(replaced, context)


@contextlib.contextmanager
def stacking_with(stack: Callable[[Any], torch.Tensor | None]) -> Iterator[None]:
    """Let `stack` try first whenever `default_collate` meets tensors. It is process-wide."""
    if not has_stock_collate_rule(torch.Tensor):
        yield
        return

    def rule(tensors: Any, **options: Any) -> Any:
        stacked = stack(tensors)
        return _STOCK_RULES[torch.Tensor](tensors, **options) if stacked is None else stacked

    _COLLATE_RULES[torch.Tensor] = rule
    try:
        yield
    finally:
        _COLLATE_RULES[torch.Tensor] = _STOCK_RULES[torch.Tensor]


def has_stock_collate_rule(kind: type) -> bool:
    """Tell whether `default_collate` treats a type as it does when nobody has changed it."""
    return kind in _COLLATE_RULES and _COLLATE_RULES[kind] is _STOCK_RULES[kind]


def can_set_worker_info() -> bool:
    return _WORKER_INFO is not None and hasattr(_WORKER_MODULE, "_worker_info")


def set_worker_info(**fields: Any) -> None:
    """Set what `get_worker_info()` returns in this process."""
    _WORKER_MODULE._worker_info = _WORKER_INFO(**fields)


def pin_batch(batch: Any) -> Any:
    """Do to a batch what a loader's `pin_memory=True` does."""
    return batch if _PIN is None else _PIN(batch)


def collate_fn_of(iterator: Any) -> Any:
    """Return the collate function that a loader's iterator gave to its workers."""
    return getattr(iterator, "_collate_fn", None)


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a sparse COO tensor's arrays; the public accessors refuse an uncoalesced one."""
    if tensor.is_coalesced():
        return [tensor.indices(), tensor.values()]
    return [tensor._indices(), tensor._values()]


def default_device() -> Any:
    """Return this thread's default device, in a form for `default_device_set`."""
    if _MODE_STACK is None or _DEVICE_MODE is None:
        return torch.get_default_device()
    return tuple(mode for mode in _MODE_STACK() if isinstance(mode, _DEVICE_MODE))


@contextlib.contextmanager
def default_device_set(default: Any) -> Iterator[None]:
    if isinstance(default, torch.device):
        with contextlib.nullcontext() if default.type == "cpu" else default:
            yield
        return
    # The public ways also write a process-wide variable, which belongs to the consumer.
    with contextlib.ExitStack() as stack:
        for mode in default:
            TorchFunctionMode.__enter__(mode)
            stack.callback(TorchFunctionMode.__exit__, mode, None, None, None)
        yield


def _find_generator_lock() -> slice | None:
    """Find the mutex in a CPU generator: the zeros between its header and its device."""
    if sys.platform != "linux" or not hasattr(probe := torch.Generator(), "_cdata"):
        return None
    layout = re.match(
        rb"(?:.{8}){2,3}?((?:\0{8}){5,6})\0\xff", ctypes.string_at(probe._cdata, 80), re.DOTALL
    )
    return layout and slice(*layout.span(1))


_GENERATOR_LOCK = _find_generator_lock()


def unlock_default_generator() -> None:
    """In a forked child, free the lock that a thread of the parent may have held."""
    if (lock := _GENERATOR_LOCK) is not None:
        ctypes.memset(torch.default_generator._cdata + lock.start, 0, lock.stop - lock.start)  # type: ignore[attr-defined]


def is_loader_iterator(value: Any) -> bool:
    return issubclass(type(value), _LOADER_ITERATOR)


def makes_stock_iterators(loader: Any) -> bool:
    maker = getattr(loader, "_get_iterator", None)
    return getattr(maker, "__module__", "").startswith(("torch.", "torchdata."))


def owns_workers(value: Any) -> bool:
    """Tell whether a value is a DataLoader's iterator, with worker processes."""
    return is_loader_iterator(value) and hasattr(value, "_workers")


def pending_iterator(loader: Any) -> Any:
    """Return the iterator that the loader's next `iter()` will use again, if there is one."""
    if getattr(loader, "_initial_iter_for_state_dict", False):  # StatefulDataLoader
        return loader._iterator
    return persistent_iterator(loader)


def persistent_iterator(loader: Any) -> Any:
    """Return the iterator that owns a loader's persistent workers, if they have started."""
    if getattr(loader, "persistent_workers", False) is True:
        return getattr(loader, "_iterator", None)
    return None


def forget_iterator(loader: Any) -> None:
    """Make a loader, or a copy of one, start workers of its own when it is next read."""
    loader._iterator = None
    if hasattr(loader, "_initial_iter_for_state_dict"):  # StatefulDataLoader
        loader._initial_iter_for_state_dict = False


class WorkerPool:
    """The worker processes behind a DataLoader's iterator."""

    _NEEDED = ("_persistent_workers", "_shutdown", "_shutdown_workers", "_worker_result_queue")

    @classmethod
    def behind(cls, iterator: Any) -> "WorkerPool | None":
        """Return None for any other iterator, whose clean-up is then left to its finalizer.

        The iterator may still be starting its workers.
        """
        known = owns_workers(iterator) and all(hasattr(iterator, name) for name in cls._NEEDED)
        return cls(iterator) if known else None

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.persistent: bool = iterator._persistent_workers

    def processes(self) -> list[BaseProcess]:
        return list(self.iterator._workers)

    def before_reset(self, call: Callable[[], None] | None) -> None:
        """Have `call` run before anyone starts a new pass on these persistent workers."""
        iterator = self.iterator

        def reset(*args: Any, **kwargs: Any) -> None:
            assert call is not None
            call()
            type(iterator)._reset(iterator, *args, **kwargs)

        vars(iterator).pop("_reset", None)
        if call is not None and self.persistent and hasattr(iterator, "_reset"):
            iterator._reset = reset

    def take_from_sigchld(self) -> None:
        """Keep PyTorch's SIGCHLD handler from raising, on the main thread and at any line."""
        if _FORGET_PIDS is not None and getattr(self.iterator, "_worker_pids_set", False):
            self.iterator._worker_pids_set = False
            with contextlib.suppress(ValueError):  # another thread has just done it
                _FORGET_PIDS(id(self.iterator))

    def needs(self, process: BaseProcess) -> bool:
        """Tell whether the loader still counts on this worker, or has seen it fail."""
        if self.iterator._shutdown:
            return False
        status = getattr(self.iterator, "_workers_status", None)
        if self.persistent or status is None or process.exitcode:
            return True
        return bool(status[self.processes().index(process)])

    def kill(self, reading: Callable[[], bool]) -> None:
        """Kill the workers, and make whoever is waiting for their results fail at once."""
        pin_thread = getattr(self.iterator, "_pin_memory_thread", None)
        if pin_thread is not None:
            self.iterator._pin_memory_thread_done_event.set()
        for process in self.processes():
            process.kill()
        if pin_thread is None:
            self._jam_results(reading)
            return
        self.iterator._data_queue.put(None)
        self._jam_results(pin_thread.is_alive)
        # PyTorch would stop this thread through a lock that a dead worker may hold.
        if not self.iterator._shutdown:
            del self.iterator._pin_memory_thread

    def _jam_results(self, reading: Callable[[], bool]) -> None:
        # The parent holds the pipe's write end too, so a reader never sees its end, and a worker
        # killed in mid-message would block it for good. Zeros complete that message, invalidly.
        if os.name != "posix":
            return
        nothing = pickle.dumps((None, None))
        filler = struct.pack("!i", len(nothing)) + nothing
        deadline = time.monotonic() + 1
        with contextlib.suppress(OSError, AttributeError):
            results = self.iterator._worker_result_queue
            results._sem.acquire(False)  # as put() would; get() releases it
            pipe = results._writer.fileno()
            os.set_blocking(pipe, False)
            while reading() and time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    os.write(pipe, filler)
                    filler = bytes(2**16)
                time.sleep(0.001)

    def shut_down(self, loader: Any) -> None:
        """Stop and join the workers. A loader that kept them starts new ones next time."""
        if hasattr(self.iterator, "_workers_status"):
            self.iterator._shutdown_workers()
        else:  # it failed while starting them
            self.iterator._shutdown = True
            for process in self.processes():
                process.kill()
                process.join()
        if pending_iterator(loader) is self.iterator:
            forget_iterator(loader)
