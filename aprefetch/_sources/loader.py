"""The adapter for PyTorch's DataLoader and its subclasses. PyTorch still runs the workers."""

import copy
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, default_collate

from .._frameworks import accelerate
from .._sync.threads import CLOSE_WAIT, Job
from .._sync.waiting import sleep_until
from .._torch_private.loaders import (
    WorkerPool,
    collate_fn_of,
    forget_loaded_state,
    is_torchdatas,
    makes_stock_iterators,
    pending_iterator,
    persistent_iterator,
)
from .._transport.packed import Packed
from . import turns
from .reader import END, Reader
from .restart import AFRESH, UNKNOWN, Restart
from .source import Reading, Source
from .traits import can_pack, has_stock_order, is_iterable, is_stock_loader
from .workers import Supervisor, WatchedContext, one_start_at_a_time

_TAKEN_OVER = (
    "a newer {} has taken over this loader's persistent workers; give each stream its own loader, "
    "or share one with fan_out"
)


class LoaderSource(Source):
    """A DataLoader, with or without workers."""

    _is_opening = False

    def __init__(self, loader: DataLoader[Any], pack: bool) -> None:
        super().__init__(loader)
        self._pack, self.packs = pack and can_pack(loader), isinstance(loader.collate_fn, Packed)
        self.packs |= self._pack
        if is_stock_loader(loader):
            collate = getattr(loader.collate_fn, "__wrapped__", loader.collate_fn)  # of packed()
            stacks = loader.batch_sampler is not None and collate is default_collate
            self.fresh = loader.num_workers > 0 or stacks
            self.starts_next_epoch = False
        if is_stock_loader(loader) and makes_stock_iterators(loader):
            self.restart, self.is_harmless = judge_loader(loader)

    def reader(self, reading: Reading) -> Reader:
        if not self.value.num_workers:
            return super().reader(reading)
        if self.value.persistent_workers:  # there is one set of workers, and one iterator
            for older in turns.owners(self.value, before=reading.owner):
                older.fail(RuntimeError(_TAKEN_OVER.format("stream")))
        return _WorkersReader(self, reading)

    def parts(self) -> list[Any]:
        return [self.value] if accelerate.is_prepared(self.value) else super().parts()

    def may_own_workers(self) -> bool:
        return persistent_iterator(self.value) is not None or self._is_stateful()

    def start(self, call: Callable[[Any], Any], watch: Callable[[WorkerPool], None]) -> Any:
        """Make a call that may start the workers, with settings of ours.

        It is made on a shallow copy, so that no other thread sees the user's loader changed.
        """
        loader = self.value
        if not is_stock_loader(loader) or hasattr(loader, "__del__"):
            return call(loader)
        double = object.__new__(type(loader))
        vars(double).update(vars(loader))
        double.multiprocessing_context = WatchedContext(loader.multiprocessing_context, watch)
        if self._pack:
            collate = loader.collate_fn
            collate = collate.__wrapped__ if isinstance(collate, Packed) else collate
            double.collate_fn = Packed(collate, pins=loader.pin_memory)
        before = dict(vars(double))
        try:
            return call(double)
        finally:
            after = vars(double).items()
            vars(loader).update({k: v for k, v in after if k not in before or before[k] is not v})
            vars(double).clear()  # a traceback may keep it
            before.clear()

    def save_unread(self) -> Any:
        if self._is_opening:  # and a signal handler has interrupted that
            return None
        if not (self._is_stateful() and self.value.num_workers):
            return self.save()
        state = self.start(lambda loader: loader.state_dict(), lambda _: None)
        return copy.deepcopy(state)

    def save_and_open(self, reader: Reader) -> Any:
        if not self._is_stateful():
            return super().save_and_open(reader)
        try:
            self._is_opening = True
            reader.open(self.value)  # first, or it would start its workers to answer, unwatched
            return self.save()
        finally:
            self._is_opening = False

    def load(self, state: Any) -> None:
        if state is None and self._is_stateful():  # as version 1 saved an unread one
            forget_loaded_state(self.value)
        super().load(state)

    def _is_stateful(self) -> bool:
        return is_stock_loader(self.value) and is_torchdatas(self.value)


def judge_loader(loader: Any) -> tuple[Restart, bool]:
    """Return how a loader with PyTorch's or our iteration restarts, and whether it is harmless."""
    if is_iterable(loader.dataset):
        return (AFRESH, True) if loader.num_workers else (UNKNOWN, False)
    order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return AFRESH, bool(loader.num_workers) and has_stock_order(order)


class _WorkersReader(Reader):
    """Reads from workers under a `Supervisor`, which turns their death into an error at once."""

    def __init__(self, source: LoaderSource, reading: Reading) -> None:
        super().__init__(reading.owner)
        self._source = source
        self._jobs, self._to_gpu = reading.jobs, reading.to_gpu
        self._supervisor: Supervisor | None = None
        self._packer: Packed | None = None

    def open(self, loader: Any) -> None:
        self._value = loader
        if (running := pending_iterator(loader)) is not None:
            self._watch(WorkerPool.behind(running))  # iter() may wait for these workers
        with one_start_at_a_time(skip=running is not None):
            self.iterator = self._unless_workers_fail(self._source.start, iter, self._watch)
        supervisor = self._supervisor
        if supervisor is None or supervisor.pool.iterator is not self.iterator:
            self._watch(WorkerPool.behind(self.iterator))
        if self._supervisor is not None:
            self._supervisor.started()
            self._supervisor.pool.before_reset(self._give_way)

    def read(self) -> Any:
        return self._unless_workers_fail(next, self.iterator, END)

    def survives(self, error: Exception) -> bool | None:
        return False if self._supervisor is not None and self._supervisor.failure else None

    def interrupt(self, for_good: bool) -> None:
        if for_good and (supervisor := self._supervisor) is not None:
            supervisor.end_pass()

    def jobs(self) -> list[Job]:
        return [] if self._supervisor is None else [self._supervisor.job]

    def close(self) -> None:
        self._watch(None)
        super().close()

    def _give_way(self) -> None:
        """A plain loop is starting on the same workers, and this reader may still be in a fetch."""
        if self._packer is not None:
            self._packer.to_gpu = False
        self._owner.fail(RuntimeError(_TAKEN_OVER.format("loop")))
        sleep_until(turns.changed, lambda: self.iterator is None, perf_counter() + CLOSE_WAIT)

    def _watch(self, pool: WorkerPool | None) -> None:
        """Supervise these workers, in place of any that the loader has replaced."""
        if self._packer is not None:
            self._packer.to_gpu = False  # a plain loop may be the next to read these workers
        if self._supervisor is not None:
            self._supervisor.shut_down(self._value)
            self._supervisor.pool.before_reset(None)
        packer = collate_fn_of(pool and pool.iterator)
        is_ours = isinstance(packer, Packed) and packer is not self._value.collate_fn
        self._packer = packer if is_ours else None
        if self._packer is not None:
            self._packer.to_gpu = self._to_gpu
        self._supervisor = (
            None if pool is None else Supervisor(pool, self._owner.is_done, self._jobs)
        )

    def _unless_workers_fail(self, call: Callable[..., Any], *args: Any) -> Any:
        result = None
        try:
            if self._supervisor is None or self._supervisor.begin_read():
                result = call(*args)
        except Exception as error:
            if self._supervisor is None or not self._supervisor.explains(error):
                raise
        finally:
            del args
            if self._supervisor is not None:
                self._supervisor.reading = False
        if self._supervisor is not None and self._supervisor.failure:
            raise RuntimeError(self._supervisor.failure)  # what came through the pipe is noise
        return result
