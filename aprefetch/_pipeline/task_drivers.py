"""Run a producer over an async source: in a task on the consumer's loop, or on a private one."""

import asyncio
import contextvars
import inspect
import threading
from functools import partial
from typing import Any
from weakref import WeakSet

import anyio

from .._batch.tensors import count_bytes
from .._batch.tree import flatten
from .._device.modes import Modes
from .._device.ordering import current_streams, made_current
from .._sources.reader import END, AsyncReader
from .._sync.executor import Executor
from .._sync.overlap import Trust, watch_this_thread
from .._sync.threads import Job, Jobs
from .._sync.waiting import call_on_loop, sleep_async, wait_for_future
from .lane import Mark
from .producer import Producer

_INLINE_BYTES = 2**18  # a task copies this much sooner than it could hand the batch to a thread
_FETCHES_PER_TURN = 16  # a blocking step leaves the loop few turns, so each must fill the queue
_cancelled_generators: WeakSet[Any] = WeakSet()


class TaskDriver:
    """Reads an async source in a task."""

    job: Job | None = None
    is_beside_the_step = False

    def __init__(
        self, producer: Producer, jobs: Jobs, modes: Modes, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.modes = modes
        self.loop = loop
        self._producer: Producer | None = producer
        self._jobs = jobs
        self._executor = Executor(jobs)
        self._task: asyncio.Task[None] | None = None
        self._reading = False  # a cancel may cut this short, but never the source's clean-up

    def start(self) -> None:
        if self.job is None and self._producer is not None:
            context, _ = self._producer.steward.context()
            task = self.loop.create_task(self._run(), context=context)
            # A loop that closes without cancelling its tasks need not hear about this one.
            task._log_destroy_pending = False  # type: ignore[attr-defined]
            self.job = self._jobs.adopt("source task", task)

    def wake(self) -> None:
        if self._reading:
            call_on_loop(self.loop, self._cancel)

    def is_alive(self) -> bool:
        return self._task is not None and not self.loop.is_closed()

    def can_run(self) -> bool:
        return self.loop.is_running()

    def is_spent(self) -> bool:
        """Tell whether the task has ended, as it does when its loop shuts down."""
        return self.job is not None and self.job.done

    def _cancel(self) -> None:
        if self._task is not None and self._reading:
            self._reading = False
            self._task.cancel()

    async def _run(self) -> None:
        if (producer := self._producer) is None:
            return
        self._task, self._producer = asyncio.current_task(), None
        try:
            await self._serve(producer)
            while not producer.may_exit():
                await sleep_async([producer.audience.room], producer.may_exit)
            if producer.audience.has_garbage():
                self._executor.submit("clean-up", producer.tidy)
        finally:
            self._task = None

    async def _serve(self, producer: Producer) -> None:
        fetches = 0
        while not producer.is_done() and producer.driver is self:
            try:
                if (blocker := producer.blocker()) is not None:
                    if producer.is_untidy():
                        producer.tidy()
                    await sleep_async([blocker], producer.has_work)
                elif (fetches := fetches + 1) % _FETCHES_PER_TURN == 0:
                    await asyncio.sleep(0)
                else:
                    await self._fetch(producer)
            except asyncio.CancelledError as error:
                if not (producer.is_wanted() or producer.is_done()):
                    return  # parked, and its loop is shutting down; another loop may go on
                producer.fail(error)
            except BaseException as error:
                if self.loop.is_closed():
                    raise  # the garbage collector is closing this task
                producer.handle(error)
        if producer.driver is self:
            await producer.close(self)
            producer.finish()
            producer.settle()

    async def _fetch(self, producer: Producer) -> None:
        with producer.working():
            if producer.is_wanted():
                producer.steward.run_queued()
                if not producer.was_opened():
                    _refuse_if_cancelled(producer.steward.source.value)
                await producer.fetch(self)

    async def close_reader(self, producer: Producer) -> None:
        assert isinstance(producer.reader, AsyncReader)
        await producer.reader.aclose()

    async def read(self, producer: Producer) -> Any:
        reader, self._reading = producer.reader, True
        try:
            if producer.is_done():  # since before `wake` could see that we were reading
                raise asyncio.CancelledError
            return await reader.read()
        except StopAsyncIteration:
            return END
        except asyncio.CancelledError as error:
            if inspect.isasyncgen(iterator := reader.iterator) and iterator.ag_frame is None:
                _cancelled_generators.add(iterator)
            producer.fail(error)
            raise
        finally:
            self._reading = False

    async def send(self, producer: Producer, batch: Any, mark: Mark | None) -> None:
        flat = flatten(batch)
        on_host = all(leaf.is_cpu for leaf in flat.leaves)
        uses_gpu = any(lane.mover.slots for lane in producer.audience.lanes)
        is_quick = on_host and not uses_gpu and count_bytes(flat.leaves) <= _INLINE_BYTES
        if is_quick or any(leaf.is_mps for leaf in flat.leaves):
            return producer.send(batch, flat, mark)
        # A snapshot of CUDA tensors must be on the stream where the source will next write them.
        streams, set_up = current_streams(flat.leaves), self.modes.set_up

        def send() -> None:
            set_up()
            with made_current(streams):
                producer.send(batch, flat, mark)

        sent = self._executor.submit("staging", send)
        try:
            await wait_for_future(sent)
            return sent.result()
        except asyncio.CancelledError:  # the thread is still sending
            await wait_for_future(sent)
            raise
        finally:
            del sent  # or it would make a cycle with the traceback of its error


class OwnLoopDriver(TaskDriver):
    """Reads an async source on its private loop, which a thread runs for as long as the task."""

    is_beside_the_step = True

    def __init__(self, producer: Producer, jobs: Jobs, modes: Modes) -> None:
        self._private = producer.steward.private_loop()
        self._claim = threading.Lock()  # an interrupted `start` is repeated, and both may succeed
        super().__init__(producer, jobs, modes, self._private.loop)

    def start(self) -> None:
        if self.job is None and self._producer is not None:
            producer = self._producer
            work = partial(self._run_loop, producer.steward.context()[0], producer.guard.trust)
            self.job = self._jobs.spawn("source loop", work)

    def can_run(self) -> bool:
        return self.is_alive()

    def _run_loop(self, context: contextvars.Context, trust: Trust) -> None:
        if self._claim.acquire(blocking=False):
            watch_this_thread(trust)
            with self.modes.applied():
                self._private.run(self._run(), context)


def _refuse_if_cancelled(source: Any) -> None:
    if inspect.isasyncgen(source) and source in _cancelled_generators:
        raise anyio.ClosedResourceError(
            "closing a stream cancelled this async generator in mid-fetch, so it cannot go on; to "
            "pause one, leave the loop with `break` and keep the stream open"
        )
