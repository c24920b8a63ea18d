"""Answer one group of a `Batcher`'s requests, on its thread."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from .._batch.rows import unbatch
from .._batch.tree import flatten
from .._device.download import Download
from .._device.mover import Mover
from .._errors import deliverable, wrapped
from .._sync.waiting import call_on_loop
from .requests import Request


class Server:
    """Collates requests, runs the model, and hands out the rows."""

    def __init__(
        self, fn: Callable[[Any], Any], collate: Callable[[list[Any]], Any], mover: Mover
    ) -> None:
        self._fn = fn
        self._collate = collate
        self._mover = mover
        self._set_up_thread = mover.thread_setup()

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
                _settle(requests, self._run(batch, len(requests)), asyncio.Future.set_result)
            except BaseException as error:
                fail(requests, error, "fn")
            return
        for group in _divide(requests):
            self.answer(group)

    def _run(self, batch: Any, rows: int) -> list[Any]:
        mover = self._mover
        try:
            batch = mover.move(mover.stage(batch, flatten(batch), snapshot=False, shared=False))
            fence = mover.seal(batch, transformed=False, copied=None)
        finally:
            self._set_up_thread()  # back from the copy stream
        if fence is not None:
            fence.accept()
        with torch.inference_mode():
            result = self._fn(batch)
        flat = flatten(result)
        if not all(leaf.is_cpu and not leaf.requires_grad for leaf in flat.leaves):
            flat = flatten(Download(flat).finish())
        mover.finish()
        return unbatch(flat, rows)


def fail(requests: Sequence[Request], error: BaseException, origin: str) -> None:
    # SystemExit and its kin would stop the caller's whole loop.
    error = deliverable(error, origin) if isinstance(error, Exception) else wrapped(error, origin)
    _settle(requests, [error] * len(requests), asyncio.Future.set_exception)


def _divide(requests: list[Request]) -> Iterable[list[Request]]:
    groups: dict[Hashable, list[Request]] = {}
    for request in requests:
        groups.setdefault(request.form, []).append(request)
    if len(groups) > 1:
        return groups.values()
    return requests[: len(requests) // 2], requests[len(requests) // 2 :]


def _settle(requests: Sequence[Request], outcomes: list[Any], how: Callable[..., None]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Any]]] = {}
    for request, outcome in zip(requests, outcomes, strict=True):
        if (reply := request.take_reply()) is not None:
            by_loop.setdefault(reply.get_loop(), []).append((reply, outcome))

    def settle(pairs: list[tuple[asyncio.Future[Any], Any]]) -> None:
        for reply, outcome in pairs:
            if not reply.done():
                how(reply, outcome)

    for loop, pairs in by_loop.items():  # one wake-up per batch, not per request
        call_on_loop(loop, settle, pairs)
