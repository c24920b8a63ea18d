"""Read the source into the lanes: on a thread for a sync source, in a task for an async one."""

import asyncio
import copy
import inspect
import warnings
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import anyio
import torch

from .._batch.tensors import count_bytes
from .._batch.tree import Flat, flatten
from .._device.ordering import current_streams, made_current
from .._torch_private import default_device
from .claims import Claim
from .errors import deliverable, workers_released
from .lane import Lane
from .meter import ProducerTimes
from .reader import Reader
from .sources import Interrupted
from .threads import Errands
from .waiting import Condition, call_on_loop, running_loop, wait, wait_async, wait_for_future

if TYPE_CHECKING:
    from .pipeline import Pipeline

_INLINE_BYTES = 2**18  # a task copies this much sooner than it could hand the batch to a thread
_cancelled_generators: WeakSet[Any] = WeakSet()


class Producer:
    """One stretch of reading. Once halted it only finishes the fetch that it is in."""

    def __init__(self, pipeline: "Pipeline", claim: Claim, times: ProducerTimes) -> None:
        self._pipeline = pipeline
        self._router = pipeline.router
        self._claim = claim
        self._times = times
        self._reserved: list[Lane] = []
        self._set_up_thread = pipeline.thread_setup()

    def halt(self, *, for_good: bool) -> None:
        self._claim.ending = True
        self._pipeline.room.notify()

    def _blocked(self) -> Condition | None:
        if self._claim.ending or (lane := self._router.full_lane()) is None:
            return None
        if lane.parked and self._pipeline.evict_if_in_the_way(lane):
            return self._blocked()
        return self._pipeline.room

    def _reserve(self) -> bool:
        if not self._claim.ending:
            self._reserved = self._router.reserve()
        return not self._claim.ending

    def _may_open(self) -> bool:
        return not (self._claim.ending or self._pipeline.ended)

    def _state_of(self, source: Any) -> Any:
        return copy.deepcopy(source.state_dict()) if self._pipeline.options.checkpoint else None

    def _send(self, batch: Any, flat: Flat | None, state: Any) -> None:
        router, lock = self._router, self._pipeline.lock
        if self._pipeline.options.mode == "first_free":
            with lock:
                self._reserved = router.reconsider(self._reserved)
        with self._times.staging:
            flat = flat or flatten(batch)
            if not self._times.staging.batch:
                self._times.describe(flat.leaves)
            parcels = router.stage(batch, flat, self._reserved)
        with lock:
            lanes, self._reserved = self._reserved, []
            router.commit(lanes, parcels, state)
            if self._pipeline.stopped:
                router.drop_incomplete_round()

    def _end(self, *, exhausted: bool, error: BaseException | None = None) -> None:
        self._claim.ending = True
        with workers_released(error), self._pipeline.lock:
            self._router.unreserve(self._reserved)
            self._reserved = []
            if exhausted:
                self._pipeline.end(None if error is None else deliverable(error, "the source"))
            self._pipeline.producers.discard(self)


class ThreadProducer(Producer):
    def __init__(self, pipeline: "Pipeline", source: Any, times: ProducerTimes) -> None:
        super().__init__(pipeline, Claim(source), times)
        self._set_default_device = default_device()
        self._reader = Reader(source, self._claim, pipeline.crew)
        pipeline.crew.spawn("source reader", partial(self._run, torch.is_grad_enabled()))

    def halt(self, *, for_good: bool) -> None:
        super().halt(for_good=for_good)
        self._reader.interrupt()

    def _run(self, grad_enabled: bool) -> None:
        reader = self._reader
        with self._claim:
            try:
                self._set_up_thread()
                self._set_default_device()
                torch.set_grad_enabled(grad_enabled)
                if wait(Claim.lock, self._claim.blocked, self._may_open, reader.bell):
                    self._end(exhausted=self._pump(self._open()))
                else:
                    self._end(exhausted=False)
            except Interrupted:
                self._end(exhausted=False)
            except BaseException as error:
                self._end(exhausted=True, error=error)
            try:
                reader.close()
            except Exception as error:
                _warn_of_teardown(error)
            finally:
                reader.source = None

    def _open(self) -> Callable[[], Any]:
        pipeline, reader = self._pipeline, self._reader
        if pipeline.opened:
            return reader.open(resume=True)
        if pipeline.options.checkpoint and pipeline.bookmark.prepare(reader.source):
            next(iter(reader.open(), object()), None)
            reader.close()
            pipeline.bookmark.reapply_epoch(reader.source)
        with self._times.start_up:
            read = reader.open()
        pipeline.note_iterator(is_source=reader.iterator is reader.source)
        return read

    def _pump(self, read: Callable[[], Any]) -> bool:
        """Return whether the source came to its end."""
        lock, source, fetch = self._pipeline.lock, self._reader.source, self._times.fetch
        blocked, reserve, bell = self._blocked, self._reserve, self._reader.bell
        while wait(lock, blocked, reserve, bell):
            with fetch:
                try:
                    batch = read()
                except StopIteration:
                    return True
                state = self._state_of(source)
            self._send(batch, None, state)
            del batch
        return False


class TaskProducer(Producer):
    def __init__(self, pipeline: "Pipeline", source: Any, times: ProducerTimes) -> None:
        self._loop = running_loop()
        super().__init__(pipeline, Claim(source, self._loop), times)
        self._errands = Errands(pipeline.crew)
        self._iterator: Any = None
        self._interruptible = False
        self._task: asyncio.Task[None] | None = self._loop.create_task(self._run(source))
        # A loop that closes without cancelling its tasks need not hear about this one.
        self._task._log_destroy_pending = False  # type: ignore[attr-defined]
        pipeline.crew.adopt("source task", self._task)

    def halt(self, *, for_good: bool) -> None:
        super().halt(for_good=for_good)
        if for_good:  # cancelling ends a generator, so a pause lets the fetch finish
            call_on_loop(self._loop, self._cancel)

    def _cancel(self) -> None:
        if self._task is not None and self._interruptible:
            self._interruptible = False  # a second cancel would cut the source's clean-up short
            self._task.cancel()

    async def _run(self, source: Any) -> None:
        with self._claim:
            try:
                self._interruptible = True
                if await wait_async(Claim.lock, self._claim.blocked, self._may_open):
                    await self._open(source)
                    self._end(exhausted=await self._pump(source))
                else:
                    self._end(exhausted=False)
            except BaseException as error:
                if self._loop.is_closed():
                    raise  # the garbage collector is closing this task
                called_off = self._claim.ending and isinstance(error, asyncio.CancelledError)
                if called_off and inspect.isasyncgen(source) and source.ag_frame is None:
                    _cancelled_generators.add(source)
                self._end(exhausted=not called_off, error=error)
            self._interruptible = False
            try:
                await self._close(source)
            except Exception as error:
                _warn_of_teardown(error)
            finally:
                self._task = None

    async def _open(self, source: Any) -> None:
        pipeline = self._pipeline
        if inspect.isasyncgen(source) and source in _cancelled_generators:
            raise anyio.ClosedResourceError(
                "closing a stream cancelled this async generator in mid-fetch, so it cannot go "
                "on; to pause one, leave the loop with `break` and keep the stream open"
            )
        if pipeline.opened:
            self._iterator = source
            return
        if pipeline.options.checkpoint and pipeline.bookmark.prepare(source):
            self._iterator = aiter(source)
            await anext(self._iterator, None)
            await self._close(source)
            pipeline.bookmark.reapply_epoch(source)
        self._iterator = aiter(source)
        pipeline.note_iterator(is_source=self._iterator is source)

    async def _pump(self, source: Any) -> bool:
        while await self._wait_for_room():
            with self._times.fetch:
                try:
                    batch = await anext(self._iterator)
                except StopAsyncIteration:
                    return True
                state = self._state_of(source)
            await self._send_from_loop(batch, state)
            del batch
        return False

    async def _wait_for_room(self) -> bool:
        # A blocking step leaves the loop few turns, so one turn fills all the room there is.
        with self._pipeline.lock:
            if self._blocked() is None and self._times.fetch.batch % 16:
                return self._reserve()
        return await wait_async(self._pipeline.lock, self._blocked, self._reserve)

    async def _send_from_loop(self, batch: Any, state: Any) -> None:
        flat = flatten(batch)
        on_host = all(leaf.is_cpu for leaf in flat.leaves)
        if on_host and not self._pipeline.uses_gpu and count_bytes(flat.leaves) <= _INLINE_BYTES:
            return self._send(batch, flat, state)
        # A snapshot of CUDA tensors must be on the stream where the source will next write them.
        streams = current_streams(flat.leaves)

        def send() -> None:
            self._set_up_thread()
            with made_current(streams):
                self._send(batch, flat, state)

        sent = self._errands.submit("staging", send)
        try:
            await wait_for_future(sent)
            return sent.result()
        except asyncio.CancelledError:  # the thread still holds the reservation
            await wait_for_future(sent)
            raise
        finally:
            del sent  # or it would make a cycle with the traceback of its error

    async def _close(self, source: Any) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not source and isinstance(iterator, AsyncGenerator):
            await iterator.aclose()


def _warn_of_teardown(error: Exception) -> None:
    # The pass is over, so there is no consumer to raise it in.
    warnings.warn(f"closing the source's iterator raised {error!r}", RuntimeWarning, stacklevel=1)
