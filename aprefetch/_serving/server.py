"""Answer one group of a `Batcher`'s requests, on its thread."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Hashable, Iterable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import default_collate

from .._batch.replies import Replies, unbatched
from .._batch.tree import Flat, flatten
from .._device.download import Download
from .._device.mover import Mover
from .._device.to_host import to_host
from .._errors import deliverable, wrapped
from .._sources.reader import END
from .._sync.waiting import Condition, call_on_loop, sleep_until
from .requests import Reply, Request


class Server:
    """Collates requests, runs the model, and hands out the rows."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        collate: Callable[[list[Any]], Any],
        unbatch: Callable[[Any], Iterable[Any]] | None,
        mover: Mover,
    ) -> None:
        self._fn, self._collate, self._unbatch, self._mover = fn, collate, unbatch, mover
        self._set_up_thread = mover.thread_setup()
        self._loop = asyncio.get_running_loop()
        self._replies = Replies()
        self._task: asyncio.Task[None] | None = None  # of an async `fn`
        self._awaited: list[Request] = []

    def answer(self, requests: list[Request]) -> None:
        try:
            self._set_up_thread()
            batch = self._collate([request.item.accept() for request in requests])
        except BaseException as error:
            if len(requests) == 1:
                fail(requests, error, "collate")
                return
        else:
            try:
                self._run(batch, requests)
            except BaseException as error:
                fail(requests, error, "fn")
            return
        for group in _divide(requests):
            if wanted := list(filter(Request.is_wanted, group)):
                self.answer(wanted)

    def cancel_if_unwanted(self) -> None:
        """Stop an async `fn` that nobody waits for any more. Any thread may call this."""

        def cancel() -> None:
            if self._task is not None and not any(map(Request.is_wanted, self._awaited)):
                self._task.cancel()
                self._task = None  # once, so that its clean-up can await

        if self._task is not None:
            call_on_loop(self._loop, cancel)

    def _run(self, batch: Any, requests: list[Request]) -> None:
        if self._collate is default_collate and len(requests) > 1:
            self._replies.check_stacking(batch)
        batch = self._moved(batch)
        with torch.inference_mode():
            result = self._fn(batch)
        if inspect.isawaitable(result) or isinstance(result, AsyncGenerator):
            self._run_on_loop(result, requests)
        elif isinstance(result, Generator) and _streams(requests):
            self._generate(result, requests)
        else:
            _check_kind(result, requests)
            _settle(requests, self._cut(result, len(requests)), "set_result")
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
                    _settle(requests, self._cut(step, len(requests)), "add")
        _settle(requests, [None] * len(requests), "set_result")

    def _run_on_loop(self, result: Any, requests: list[Request]) -> None:
        ended, done = Condition(), list[object]()

        def finish(task: asyncio.Task[None]) -> None:
            self._task, self._awaited = None, []
            if error := asyncio.CancelledError() if task.cancelled() else task.exception():
                fail(requests, error, "fn")
            done.append(task)
            ended.notify()

        def start() -> None:
            self._task, self._awaited = (
                self._loop.create_task(self._await(result, requests)),
                requests,
            )
            self._task.add_done_callback(finish)
            self.cancel_if_unwanted()

        self._loop.call_soon_threadsafe(start)
        while not (sleep_until(ended, lambda: done, perf_counter() + 1) or self._loop.is_closed()):
            pass

    async def _await(self, result: Any, requests: list[Request]) -> None:
        rows = len(requests)
        try:
            result = await result if inspect.isawaitable(result) else result
            if not (isinstance(result, AsyncGenerator) and _streams(requests)):
                _check_kind(result, requests)
                return _settle(requests, self._cut(await _on_host(result), rows), "set_result")
            async with contextlib.aclosing(result):
                async for step in result:
                    _settle(requests, self._cut(await _on_host(step), rows), "add")
                    await asyncio.sleep(0)  # the readers' turn, if it never awaits
            _settle(requests, [None] * rows, "set_result")
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            fail(requests, error, "fn")
        return None

    def _cut(self, result: Any, rows: int) -> list[Any]:
        if self._unbatch is None:
            flat = flatten(result)
            return self._replies.cut(
                flatten(Download(flat).finish()) if _is_away(flat) else flat, rows
            )
        with torch.inference_mode():
            replies = unbatched(self._unbatch, result, rows)
        if _is_away(Flat(replies)):
            replies = Download(flatten(replies)).finish()
        return self._replies.separate(replies)


def _is_away(flat: Flat) -> bool:
    tensors = (leaf for leaf in flat.leaves if isinstance(leaf, torch.Tensor))
    return any(not tensor.is_cpu or tensor.requires_grad for tensor in tensors)


async def _on_host(result: Any) -> Any:
    return await to_host(result) if _is_away(Flat(result)) else result


def _streams(requests: list[Request]) -> bool:
    return requests[0].streams


def _check_kind(result: Any, requests: list[Request]) -> None:
    if _streams(requests):
        raise TypeError(
            f"iterate() needs a generator fn, but it returned a {type(result).__name__}"
        )
    if isinstance(result, Generator | AsyncGenerator):
        raise TypeError(
            "fn gave a generator, so use `async for ... in batcher.iterate(sample)` to read its "
            "steps, or return a list if it holds one reply per request"
        )


def fail(requests: Sequence[Request], error: BaseException, origin: str) -> None:
    # SystemExit and its kin would stop the caller's whole loop.
    error = deliverable(error, origin) if isinstance(error, Exception) else wrapped(error, origin)
    _settle(requests, [error] * len(requests), "set_exception")


def _divide(requests: list[Request]) -> Iterable[list[Request]]:
    groups: dict[Hashable, list[Request]] = {}
    for request in requests:
        groups.setdefault(request.form, []).append(request)
    if len(groups) > 1:
        return groups.values()
    return requests[: len(requests) // 2], requests[len(requests) // 2 :]


def _settle(requests: Sequence[Request], outcomes: list[Any], method: str) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Reply, Any]]] = {}
    for request, outcome in zip(requests, outcomes, strict=True):
        if (reply := request.reply if method == "add" else request.take_reply()) is not None:
            by_loop.setdefault(reply.get_loop(), []).append((reply, outcome))

    def settle(pairs: list[tuple[Reply, Any]]) -> None:
        for reply, outcome in pairs:
            if not reply.done():
                getattr(reply, method)(outcome)

    for loop, pairs in by_loop.items():  # one wake-up per batch, not per request
        call_on_loop(loop, settle, pairs)
