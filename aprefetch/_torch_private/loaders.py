"""A DataLoader's iterator, and the worker processes behind it."""

import contextlib
import os
import pickle
import struct
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import fetch, signal_handling, worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

ITERATION_METHODS = ("_get_iterator", "_index_sampler", "_auto_collation")  # of a DataLoader


def set_worker_info(**fields: Any) -> None:
    """Set what `get_worker_info()` returns in this process."""
    worker._worker_info = worker.WorkerInfo(**fields)


def reseed_worker_info(seed: int) -> None:
    if (info := worker._worker_info) is not None:
        set_worker_info(id=info.id, num_workers=info.num_workers, seed=seed, dataset=info.dataset)


def on_new_fetcher(change: Callable[[Any], None]) -> None:
    """In one of PyTorch's workers, see the object that reads `.dataset` as each pass begins."""
    base: Any = fetch._BaseDatasetFetcher
    initialize = base.__init__

    def initialize_and_change(fetcher: Any, *args: Any, **kwargs: Any) -> None:
        initialize(fetcher, *args, **kwargs)
        if worker._worker_info is not None and fetcher.dataset is worker._worker_info.dataset:
            change(fetcher)

    base.__init__ = initialize_and_change


def collate_fn_of(iterator: Any) -> Any:
    """Return the collate function that a loader's iterator gave to its workers."""
    return getattr(iterator, "_collate_fn", None)


def is_torchdatas(loader: Any) -> bool:
    return hasattr(loader, "next_iter_state")


def forget_loaded_state(loader: Any) -> None:
    """Make a StatefulDataLoader start from the beginning."""
    loader.load_state_dict({})
    loader.next_iter_state = None


def makes_stock_iterators(loader: Any) -> bool:
    maker = getattr(loader, "_get_iterator", None)
    return getattr(maker, "__module__", "").startswith(("torch.", "torchdata."))


def owns_workers(value: Any) -> bool:
    """Tell whether a value is a DataLoader's iterator, with worker processes."""
    return issubclass(type(value), _BaseDataLoaderIter) and hasattr(value, "_workers")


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
        if getattr(self.iterator, "_worker_pids_set", False):
            self.iterator._worker_pids_set = False
            with contextlib.suppress(ValueError):  # another thread has just done it
                signal_handling._remove_worker_pids(id(self.iterator))  # type: ignore[attr-defined]

    def needs(self, process: BaseProcess) -> bool:
        """Tell whether the loader still counts on this worker, or has seen it fail."""
        if self.iterator._shutdown:
            return False
        status = getattr(self.iterator, "_workers_status", None)
        if self.persistent or status is None or process.exitcode:
            return True
        return bool(status[self.processes().index(process)])

    def give_up(self, reading: Callable[[], bool]) -> None:
        """Make whoever waits for the workers fail at once. Ending them is left to the caller."""
        self.iterator._workers = [each for each in self.processes() if each.exitcode is not None]
        pin_thread = getattr(self.iterator, "_pin_memory_thread", None)
        if pin_thread is not None:
            self.iterator._pin_memory_thread_done_event.set()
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


def index_sampler_of(loader: Any) -> tuple[Any, bool]:
    """Return what yields each batch's indices, and whether those are lists. Subclasses choose."""
    return loader._index_sampler, loader._auto_collation


def reported_length(loader: Any) -> int | None:
    """Return the length of an iterable dataset, if `len(loader)` has asked for it."""
    length: int | None = loader._IterableDataset_len_called
    return length


def set_worker_signal_handlers() -> None:
    signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]


def forget_worker_info() -> None:
    worker._worker_info = None


def pytorchs_iterator(loader: Any, running: Any) -> Any:
    """Do `iter()` on a stock loader, whose persistent workers belong to `running`, if any run."""
    loader._iterator = running
    return iter(loader)
