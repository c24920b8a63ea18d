"""`Batcher`: turn single requests into batches."""

import asyncio
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Self

import anyio
from torch import Tensor
from torch.utils.data import default_collate

from .. import _checks
from .._batch.forms import exact_form, loose_form
from .._batch.tree import Flat
from .._device.cuda import make_mover
from .._device.resolve import DeviceLike, resolve_device
from .._errors import Overloaded
from .._sync import process
from .._sync.threads import Jobs, join_async, wait_for_job
from .._sync.waiting import Condition, running_loop
from .item import Item
from .reader import ReplyQueue, ReplyReader
from .requests import Reply, Request, RequestQueue
from .server import Model, Server, settle
from .stats import BatcherStats
from .taking import NEVER, NOW, Taker


class Batcher:
    """Runs `fn` on batches of the samples given to `submit`, inside `async with`.

    Args:
        fn: Gets a batch on `device`, on its own thread, under `inference_mode`. Row `i` of its
            result returns to request `i`, on the host. An `async def` one runs on the loop that
            entered the block. A generator yields one result per step, for `iterate`.
        device: None is the current CUDA device, else the CPU.
        max_size: Most requests in a batch.
        max_wait: Seconds that a request may wait for others while `fn` is free.
        max_pending: Most requests waiting for a batch; one more raises `Overloaded`.
        collate: Makes a batch from a list of samples. The default is `default_collate`.
        unbatch: Makes one reply per request from a result, as `list` does from a list of them.
        isolate: `fn` may be run again, so a batch that fails is halved until only the bad
            requests fail, each with its own error.
        group_by: Gives a sample's key, such as its rounded length. Only equal keys share a batch.
    """

    def __init__(
        self,
        fn: Callable[[Any], Any],
        device: DeviceLike = None,
        *,
        max_size: int = 32,
        max_wait: float = 0.0,
        max_pending: int = 1024,
        collate: Callable[[list[Any]], Any] | None = None,
        unbatch: Callable[[Any], Iterable[Any]] | None = None,
        isolate: bool = False,
        group_by: Callable[[Any], Hashable] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function or other callable, not {fn!r}")
        _checks.sync_function("unbatch", unbatch)
        _checks.flag("isolate", isolate)
        _checks.sync_function("group_by", group_by)
        self._server: Server | None = None
        _checks.sync_function("collate", collate)
        self._model = Model(fn, default_collate if collate is None else collate, unbatch, isolate)
        self._group_by, self._stats = group_by, BatcherStats()
        self._max_wait = _checks.seconds("max_wait", max_wait, zero_ok=True)
        self._max_pending = _checks.whole_number("max_pending", max_pending, 1)
        self._max_size = min(_checks.whole_number("max_size", max_size, 1), self._max_pending)
        self._mover = make_mover(resolve_device(device), copy_streams=1, pin=True)
        is_async = inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn)
        if is_async and self._mover.device.type == "mps":
            raise ValueError("an async fn cannot be given batches on MPS; use device='cpu'")
        self._lock = threading.Lock()
        self._pending = RequestQueue()
        self._running: list[Request] = []
        self._arrival = Condition()
        self._accepting = False
        self._jobs = Jobs()
        self._hooks = process.Hooks(self._abort, self._in_forked_child)

    async def __aenter__(self) -> Self:
        running_loop()
        if self._accepting or self._jobs.alive():
            raise RuntimeError("this Batcher is already running")
        self._server = server = Server(self._model, self._mover, self._stats)
        with self._lock:
            if self._mover.device.type == "mps":  # which is not safe to use from two threads
                self._jobs.adopt("batcher", asyncio.create_task(self._serve_on_loop(server)))
            else:
                self._jobs.spawn("batcher", lambda: self._serve(server))
            self._accepting = True
        return self

    async def __aexit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._accepting = False
            self._arrival.notify()
            unanswered = [*self._running, *self._pending] if exc_type else []
        for request in unanswered:  # an error has left them unread, and a generator may be endless
            if (
                isinstance(rows := request.reply, ReplyQueue)
                and rows.task is asyncio.current_task()
            ):
                rows.set_exception(anyio.ClosedResourceError("an error ended the Batcher's block"))
                self._withdraw(request)
        try:
            if exc_type is None or issubclass(exc_type, Exception):
                for job in self._jobs.alive():
                    await wait_for_job(job)
        finally:
            self._abort()
            await join_async(self._jobs.alive())

    @property
    def pending(self) -> int:
        """How many requests wait for a batch."""
        return len(self._pending)

    def stats(self) -> BatcherStats:
        """Return the requests served and refused, the batch sizes, and where the time went."""
        return self._stats.copy()

    async def submit(self, sample: Any) -> Any:
        """Return this sample's row of the result. Raise `Overloaded` at once if too many wait."""
        reply = running_loop().create_future()
        request = self._enqueue(sample, reply)
        try:
            return await reply
        except asyncio.CancelledError:
            self._withdraw(request)
            raise
        finally:
            del reply, request  # an error's traceback would otherwise lead back to the error

    def iterate(self, sample: Any) -> ReplyReader:
        """Give `async for` this sample's row of each result that a generator `fn` yields.

        The request is made, or refused with `Overloaded`, by this call.
        """
        rows = ReplyQueue(running_loop())
        rows.on_leaving = partial(self._withdraw, self._enqueue(sample, rows))
        return ReplyReader(rows)

    def _enqueue(self, sample: Any, reply: Reply) -> Request:
        self._check_accepting()  # before any copying: refusals are many just when time is short
        flat, stacks = Flat(sample), self._model.collate is default_collate
        form = exact_form(flat) if stacks else loose_form(flat)  # another collate may pad
        key = None if self._group_by is None else self._group_by(sample)
        if not isinstance(key, Hashable) or isinstance(key, Tensor):
            raise TypeError(
                f"group_by must give a number, string or tuple, not a {type(key).__name__}"
            )
        request = Request(Item(sample, flat, snapshot=True), form, key, reply)
        if stacks and any(getattr(leaf, "__dict__", None) for leaf in flat.leaves):
            request.goes_alone = True
            warnings.warn(
                "the default collate would give all requests the first one's metadata, so each is "
                "run alone; give the Batcher that library's own `collate`, as MONAI has one",
                RuntimeWarning,
                stacklevel=3,
            )
        with self._lock:
            self._check_accepting()
            self._pending.add(request)
            if len(self._pending) in (1, self._max_size):
                self._arrival.notify()
        return request

    def _withdraw(self, request: Request) -> None:
        with self._lock:
            self._pending.remove(request)
        if self._server is not None:
            self._server.cancel_if_unwanted()

    def _check_accepting(self) -> None:
        if not self._accepting:
            raise anyio.ClosedResourceError(
                "the Batcher is not running; submit inside `async with`"
            )
        if len(self._pending) >= self._max_pending:
            self._stats.refused += 1
            raise Overloaded(f"{self._max_pending} requests are already waiting (max_pending)")

    def _serve(self, server: Server) -> None:
        while Taker(self._lock, self._arrival, self._due).wait(self._take):
            if self._running:
                server.answer(self._running)
            self._running = []

    async def _serve_on_loop(self, server: Server) -> None:
        while await Taker(self._lock, self._arrival, self._due).wait_async(self._take):
            if self._running:
                server.answer(self._running)
            self._running = []

    def _due(self) -> float:
        # A cancelled task has not removed its request until its loop gets round to it.
        while self._pending and not (oldest := self._pending.oldest()).is_wanted():
            self._pending.remove(oldest)
        if not self._accepting or len(self._pending) >= self._max_size:
            return NOW
        return self._pending.oldest().since + self._max_wait if self._pending else NEVER

    def _take(self) -> bool:
        """Form the next batch. Return False when there will be no more."""
        if not self._pending:
            return False
        self._running = self._pending.take(self._max_size)
        return True

    def _in_forked_child(self) -> None:
        self._lock, self._jobs, self._accepting = threading.Lock(), Jobs(), False
        self._pending, self._running = RequestQueue(), []

    def _abort(self) -> None:
        with self._lock:
            self._accepting = False
            unanswered = list(self._running)
            while self._pending:
                unanswered += self._pending.take(self._max_size)
            self._arrival.notify()
        errors = [anyio.ClosedResourceError("the Batcher was cancelled") for _ in unanswered]
        settle(unanswered, errors, "set_exception")
        if self._server is not None:
            self._server.cancel_if_unwanted()
