"""Answer one group of a `Batcher`'s requests, on its thread."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Generator, Hashable, Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from .._batch.forms import exact_form
from .._batch.tree import Flat, flatten, size_of
from .._device.download import Download
from .._device.mover import Mover
from .._device.to_host import to_host
from .._errors import Overloaded, deliverable, wrapped
from .._sources.reader import END
from .._sync.waiting import Condition, call_on_loop, sleep_until
from .item import Item, in_new_containers
from .layout import Layouts
from .reader import ReplyQueue
from .replies import Misfit, own_copy, unbatched
from .requests import Reply, Request
from .stats import BatcherStats

_log = logging.getLogger("aprefetch")
_WITHHELD = (
    "the Batcher's fn failed on a batch of several requests; its error may hold their data, so it "
    "is only in the log. With isolate=True, only the requests at fault fail"
)
_FELL_BEHIND = "this reader has fallen too far behind the generator, and gets no more rows"


class Model(NamedTuple):
    """What the user has given a `Batcher` to run."""

    fn: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any]
    unbatch: Callable[[Any], Iterable[Any]] | None
    isolate: bool


class Server:
    """Collates requests, runs the model, and hands out the rows."""

    def __init__(self, model: Model, mover: Mover, stats: BatcherStats) -> None:
        self._model, self._mover, self._stats = model, mover, stats
        self._set_up_thread = mover.thread_setup()
        self._loop = asyncio.get_running_loop()
        self._layouts = Layouts(same_shapes=model.collate is default_collate)
        self._task: asyncio.Task[Any] | None = None  # of an async `fn`
        self._awaited: list[Request] = []
        self._has_streamed = False  # some rows of the current batch

    def answer(self, requests: list[Request]) -> None:
        stats, now, groups = self._stats, perf_counter(), [requests]
        stats.queue_time += sum(now - request.since for request in requests)
        stats.longest_queue_time = max(stats.longest_queue_time, now - requests[0].since)
        while groups:
            if not (group := list(filter(Request.is_wanted, groups.pop()))):
                continue
            is_known = self._model.unbatch is not None or self._layouts.knows(group[0].key)
            if len(group) > 1 and (group[0].goes_alone or not is_known):
                groups += [group[1:], group[:1]]
            else:
                groups += reversed(self._try(group))

    def _try(self, requests: list[Request]) -> list[list[Request]]:
        """Answer some requests, or return the groups in which to try them again."""
        origin, since, self._has_streamed = "collate", 0.0, False
        try:
            self._set_up_thread()
            batch = self._model.collate(self._samples(requests))
            origin, since = "fn", perf_counter()
            self._stats.batch_sizes[len(requests)] += 1
            self._run(batch, requests)
        except BaseException as error:
            may_repeat = self._model.isolate and not (
                self._has_streamed or isinstance(error, Misfit)
            )
            if len(requests) > 1 and (origin == "collate" or may_repeat):
                return _divide(requests)
            self._fail(requests, error, origin)
        finally:
            self._stats.fn_time += since and perf_counter() - since
        return []

    def _samples(self, requests: list[Request]) -> list[Any]:
        """Another `collate` may change them, or hand them to `fn`, before a second try."""
        samples = [request.item.accept() for request in requests]
        if self._model.collate is default_collate:
            return samples
        if self._model.isolate and len(samples) > 1:
            return [Item(each, Flat(each), snapshot=True).accept() for each in samples]
        return list(map(in_new_containers, samples))

    def _fail(self, requests: list[Request], error: BaseException, origin: str) -> None:
        """An error's text, arguments and frames may hold any request of its batch."""
        errors: list[BaseException]
        if not (wanted := list(filter(Request.is_wanted, requests))):
            return
        if isinstance(error, Misfit | _WrongKind):
            kind = ValueError if isinstance(error, Misfit) else TypeError
            errors = [kind(*error.args) for _ in wanted]
        elif len(requests) == 1:  # SystemExit and its kin would stop the caller's whole loop
            errors = [(deliverable if isinstance(error, Exception) else wrapped)(error, origin)]
        else:
            _log.error("a Batcher's fn raised on %d requests", len(requests), exc_info=error)
            errors = [RuntimeError(_WITHHELD) for _ in wanted]
        self._stats.failed += len(wanted)
        settle(wanted, errors, "set_exception")

    def cancel_if_unwanted(self) -> None:
        """Stop an async `fn` that nobody waits for any more. Any thread may call this."""

        def cancel() -> None:
            if self._task is not None and not any(map(Request.is_wanted, self._awaited)):
                self._task.cancel()
                self._task = None  # once, so that its clean-up can await

        if self._task is not None:
            call_on_loop(self._loop, cancel)

    def _run(self, batch: Any, requests: list[Request]) -> None:
        batch = self._moved(batch)
        with torch.inference_mode():
            result = self._model.fn(batch)
        if inspect.isawaitable(result) or isinstance(result, AsyncGenerator):
            self._run_on_loop(result, requests)
        elif isinstance(result, Generator) and _streams(requests):
            self._generate(result, requests)
        else:
            _check_kind(result, requests)
            self._finish(requests, self._cut(result, requests))
        self._mover.finish()

    def _moved(self, batch: Any) -> Any:
        mover, flat = self._mover, flatten(batch)
        if stray := mover.find_stray(batch, flat, ()):
            mover.report(stray)
        try:
            batch = mover.move(mover.stage(batch, flat, snapshot=False, shared=False))
            fence = mover.seal(batch, transformed=False, copied=None)
        finally:
            self._set_up_thread()  # back from the copy stream
        if fence is not None:
            fence.accept()
        return batch

    def _generate(self, steps: Generator[Any, None, Any], requests: list[Request]) -> None:
        # One block for all steps: leaving it would undo an autocast that the generator is in.
        with torch.inference_mode(), contextlib.closing(steps):
            while any(map(Request.is_wanted, requests)) and (step := next(steps, END)) is not END:
                with torch.inference_mode(False):
                    self._add(requests, self._cut(step, requests), may_wait=True)
        self._finish(requests, [None] * len(requests))

    def _add(self, requests: list[Request], rows: list[Any], *, may_wait: bool) -> None:
        self._has_streamed = True
        for request, row in zip(requests, rows, strict=True):
            reply = request.reply
            if not isinstance(reply, ReplyQueue) or reply.done():
                request.take_reply()
            elif not reply.make_room(size_of(row), may_wait):
                settle([request], [Overloaded(_FELL_BEHIND)], "set_exception")
                self._stats.failed += 1
        settle(requests, rows, "add")

    def _finish(self, requests: list[Request], replies: list[Any]) -> None:
        if len(requests) == 1 and _streams(requests) and requests[0].is_wanted():
            self._layouts.saw_last_step(requests[0].key)
        self._stats.served += sum(map(Request.is_wanted, requests))
        settle(requests, replies, "set_result")

    def _run_on_loop(self, result: Any, requests: list[Request]) -> None:
        ended, errors = Condition(), list[BaseException | None]()

        def finish(task: asyncio.Task[BaseException | None]) -> None:
            self._task, self._awaited = None, []
            errors.append(
                asyncio.CancelledError() if task.cancelled() else task.exception() or task.result()
            )
            ended.notify()

        def start() -> None:
            self._task, self._awaited = (
                self._loop.create_task(self._await(result, requests)),
                requests,
            )
            self._task.add_done_callback(finish)
            self.cancel_if_unwanted()

        self._loop.call_soon_threadsafe(start)
        while not (
            sleep_until(ended, lambda: errors, perf_counter() + 1) or self._loop.is_closed()
        ):
            pass
        if errors and errors[0] is not None:
            raise errors.pop()  # type: ignore[misc]

    async def _await(self, result: Any, requests: list[Request]) -> BaseException | None:
        try:
            result = await result if inspect.isawaitable(result) else result
            if not (isinstance(result, AsyncGenerator) and _streams(requests)):
                _check_kind(result, requests)
                self._finish(requests, self._cut(await _on_host(result), requests))
                return None
            async with contextlib.aclosing(result):
                async for step in result:
                    self._add(requests, self._cut(await _on_host(step), requests), may_wait=False)
                    if not any(map(Request.is_wanted, requests)):
                        break
                    await asyncio.sleep(0)  # the readers' turn, if it never awaits
            self._finish(requests, [None] * len(requests))
        except SystemExit as error:  # which would stop the loop
            return error
        return None

    def _cut(self, result: Any, requests: list[Request]) -> list[Any]:
        if (unbatch := self._model.unbatch) is None:
            flat = flatten(result)
            flat = flatten(Download(flat).finish()) if _is_away(flat) else flat
            samples = [request.item.value for request in requests]
            return self._layouts.cut(
                requests[0].key,
                flat,
                samples,
                is_step=_streams(requests),
                is_first=not self._has_streamed,
            )
        with torch.inference_mode():
            replies = unbatched(unbatch, result, len(requests))
        if _is_away(Flat(replies)):
            replies = Download(flatten(replies)).finish()
        return list(map(own_copy, replies))


class _WrongKind(TypeError):
    """`submit` has met a generator, or `iterate` has not."""


def _is_away(flat: Flat) -> bool:
    tensors = (leaf for leaf in flat.leaves if isinstance(leaf, torch.Tensor))
    return any(not tensor.is_cpu or tensor.requires_grad for tensor in tensors)


async def _on_host(result: Any) -> Any:
    return await to_host(result) if _is_away(Flat(result)) else result


def _streams(requests: list[Request]) -> bool:
    return requests[0].streams


def _check_kind(result: Any, requests: list[Request]) -> None:
    if _streams(requests):
        raise _WrongKind(
            f"iterate() needs a generator fn, but it returned a {type(result).__name__}"
        )
    if isinstance(result, Generator | AsyncGenerator):
        raise _WrongKind(
            "fn gave a generator, so use `async for ... in batcher.iterate(sample)` to read its "
            "steps, or return a list if it holds one reply per request"
        )


def _divide(requests: list[Request]) -> list[list[Request]]:
    groups: dict[Hashable, list[Request]] = {}
    for request in requests:
        groups.setdefault(exact_form(Flat(request.item.value)), []).append(request)
    if len(groups) > 1:
        return list(groups.values())
    return [requests[: len(requests) // 2], requests[len(requests) // 2 :]]


def settle(requests: Sequence[Request], outcomes: list[Any], method: str) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Reply, Any]]] = {}
    for request, outcome in zip(requests, outcomes, strict=True):
        if (reply := request.reply if method == "add" else request.take_reply()) is not None:
            by_loop.setdefault(reply.get_loop(), []).append((reply, outcome))

    def on_loop(pairs: list[tuple[Reply, Any]]) -> None:
        for reply, outcome in pairs:
            if not reply.done():
                getattr(reply, method)(outcome)

    for loop, pairs in by_loop.items():  # one wake-up per batch, not per request
        call_on_loop(loop, on_loop, pairs)
