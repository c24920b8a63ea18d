"""What a worker process runs.

The parent sends `(number, order)`. An order is `Work`, `Progress` to open an iterable dataset,
`NEXT` for that dataset's next batch, or `CALL_OFF`. Closing the link ends the worker.

Each batch also has a ticket, in a socket that both sides can read. Whoever takes the ticket has the
batch, so the parent can take work back from a worker that is too busy to answer, and no batch is
ever made twice.
"""

import contextlib
import gc
import pickle
import selectors
import signal
import socket
import struct
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import torch

from .._sources.reader import Interrupted
from .._sync import process, stopping
from .._sync.threads import Jobs
from .._torch_private.loaders import set_worker_info
from .._transport.link import Link, Selector, keep_from_forks
from .._transport.sender import Sender
from .iterables import IterableFetcher, open_iterable
from .reads import Read
from .rngs import seed_worker
from .samples import MapFetcher
from .settings import Recipe
from .work import Outcome, Progress, RemoteError, Work

NEXT, CALL_OFF = "next", "call off"
TICKET = struct.Struct("!Q")


def take_ticket(tickets: socket.socket) -> int | None:
    try:
        data = tickets.recv(TICKET.size)
    except OSError:  # there is none
        return None
    return int(TICKET.unpack(data)[0]) if data else None


def main(
    recipe: Recipe, end: socket.socket, tickets: socket.socket, number: int, count: int, seed: int
) -> None:
    gc.freeze()  # collecting the trainer's objects would stall this process, and copy their pages
    process.exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # and its handler is not for us
    stopping.listen()
    torch.set_num_threads(1)
    seed_worker(seed, number)
    set_worker_info(id=number, num_workers=count, seed=seed + number, dataset=recipe.dataset)
    tickets.setblocking(False)
    with contextlib.suppress(Interrupted, KeyboardInterrupt):
        _Serving(recipe, Link(end), keep_from_forks(tickets), number).run()


class _Serving:
    """Makes the batches that it is asked for, in order."""

    def __init__(self, recipe: Recipe, link: Link, tickets: socket.socket, number: int) -> None:
        self._recipe, self._link, self._tickets, self._number = recipe, link, tickets, number
        self._sender = Sender()
        self._jobs = Jobs()
        self._sending = threading.Lock()
        self._flushing = False
        self._failure: Exception | None = None
        try:
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(number)
        except Exception as error:
            self._failure = error

    def run(self) -> None:
        if self._recipe.iterable:
            return self._serve_iterable()
        fetcher = MapFetcher(self._recipe, self._sender)
        if fetcher.reads is not None:
            return self._serve_concurrently(fetcher)
        for task, work in self._orders():
            if isinstance(work, Work):
                self._make(fetcher, task, work, None)
        return None

    def _orders(self) -> Iterator[tuple[int, Any]]:
        """Yield the orders that are still ours, until the parent closes the link."""
        ticket = -1
        with contextlib.suppress(EOFError), Selector() as selector:
            selector.register(self._link.socket, selectors.EVENT_READ)
            while True:
                if not (orders := self._link.receive()):
                    selector.select()
                for task, order in orders:
                    if task and ticket < task:
                        ticket = take_ticket(self._tickets) or ticket
                    if not task or task == ticket:
                        yield task, order

    def _make(self, fetcher: MapFetcher, task: int, work: Work, reads: list[Read] | None) -> None:
        fetcher.announce = lambda offset: self._send((task, offset, None))
        failure = self._failure
        self._reply(task, Outcome(error=failure) if failure else fetcher.finish(work, reads))

    def _serve_concurrently(self, fetcher: MapFetcher) -> None:
        """A second thread starts the reads of later batches while this one collates."""
        assert fetcher.reads is not None
        started: SimpleQueue[tuple[int, Work, list[Read] | None] | None] = SimpleQueue()
        unfinished: dict[int, list[Read]] = {}
        alone = threading.Semaphore(0)

        def listen(reads: Any = fetcher.reads) -> None:
            try:
                for task, work in self._orders():
                    if not isinstance(work, Work):
                        reads.call_off([r for each in unfinished.copy().values() for r in each])
                        continue
                    unfinished[task] = own = (not self._failure and fetcher.plan(work)) or []
                    fetcher.start(own)
                    started.put((task, work, own or None))
                    if work.careful:  # so that a death can only be this batch's doing
                        alone.acquire()
            finally:
                reads.stop()
                started.put(None)

        self._jobs.spawn("listener", listen)
        try:
            while (entry := started.get()) is not None:
                self._make(fetcher, *entry)
                del unfinished[entry[0]]
                if entry[1].careful:
                    alone.release()
        finally:
            fetcher.reads.close()

    def _serve_iterable(self) -> None:
        fetcher: IterableFetcher | None = None
        orders, heard = self._orders(), SimpleQueue[Any]()

        def listen(orders: Iterator[Any] = orders) -> None:
            """See the link close even while a read waits, so that the dataset gets its exit."""
            for order in orders:
                heard.put(order)
            heard.put(None)
            closed.set()
            if (last := fetcher) is not None and last.reads is not None:
                last.reads.stop()

        closed = threading.Event()
        if self._recipe.is_async:
            self._jobs.spawn("listener", listen)
            orders = iter(heard.get, None)
        try:
            for task, order in orders:
                if closed.is_set():
                    break
                if isinstance(order, Progress):
                    if fetcher is not None:
                        fetcher.close()
                    fetcher, failure = None, self._failure
                    try:
                        fetcher = (
                            None if failure else open_iterable(self._recipe, self._sender, order)
                        )
                    except Exception as error:
                        failure = error
                elif fetcher is not None:
                    self._reply(task, fetcher.fetch())
                else:
                    self._reply(task, Outcome(error=failure, exhausted=failure is None))
                    failure = None
        finally:
            if fetcher is not None:
                fetcher.close()

    def _reply(self, task: int, outcome: Outcome) -> None:
        batch, outcome.batch, message = outcome.batch, None, None
        if outcome.error is None and not outcome.exhausted:
            try:
                message = self._sender.pack(batch)
            except Exception as error:
                outcome.error = error
        if outcome.error is not None:
            outcome.error = RemoteError.of(outcome.error, self._number, outcome.index)
        outcome.bad = [(i, RemoteError.of(error, self._number, i)) for i, error in outcome.bad]
        if outcome.progress is not None and outcome.progress.state is not None:
            try:
                pickle.dumps(outcome.progress)
            except Exception:  # then it is as if the dataset had no state
                outcome.progress = outcome.progress._replace(state=None)
        self._send((task, outcome, message))

    def _send(self, message: Any) -> None:
        with self._sending:
            self._link.send(message)
            if self._link.outbox and not self._flushing:
                self._flushing = True
                self._jobs.spawn("flusher", self._flush)

    def _flush(self) -> None:
        while True:
            self._link.wait(selectors.EVENT_WRITE)
            with self._sending:
                self._link.flush()
                if not self._link.outbox:
                    self._flushing = False
                    return
