"""What a worker process runs.

The parent sends `(ticket, order)`, and gets an outcome for each ticket but 0. Closing the link ends
the worker.
"""

import contextlib
import gc
import os
import selectors
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from time import monotonic, thread_time
from typing import Any, NamedTuple

import torch

from ..._observe.machine import anonymous_memory
from ..._sources.reader import Interrupted
from ..._sync import process, stopping
from ..._sync.threads import Jobs
from ..._torch_private import loaders
from ..._transport.link import Link, Selector
from ..._transport.sender import Sender
from ..epochs.rngs import seed_worker
from ..making.makers import maker_for
from ..making.work import FIRST_MEMORY, MEMORY, OFFSET, SINCE, TICKET, Outcome, RemoteError
from ..settings import Recipe
from . import stacks

CALL_OFF = "call off"
_WEIGHING = 0.004  # the share of a worker's time that measuring its memory may take
CTRL_C = 130  # the exit code after one


class Identity(NamedTuple):
    """What `get_worker_info()` says."""

    id: int
    num_workers: int
    seed: int


def main(
    recipes: list[Recipe],
    end: socket.socket,
    vitals: Any,
    identity: Identity,
    dumps: socket.socket | None,
) -> None:
    recipe = recipes.pop()  # so that the process object does not keep the dataset to the end
    process.exit_with_parent()
    loaders.set_worker_signal_handlers()
    stopping.listen()
    stacks.dump_when_asked_to_stop(dumps)
    torch.set_num_threads(1)
    seed_worker(identity.seed - identity.id, identity.id)
    loaders.set_worker_info(**identity._asdict(), dataset=recipe.dataset)
    gc.freeze()  # collecting the trainer's objects would stall this process, and copy their pages
    try:
        _Serving(recipe, Link(end), vitals, identity.id).run()
    except Interrupted:
        pass
    except KeyboardInterrupt:
        sys.exit(0 if stopping.was_asked() else CTRL_C)
    finally:
        loaders.forget_worker_info()  # so that the dataset is finalized


class _Serving:
    """Makes the batches that it is asked for, in order."""

    def __init__(self, recipe: Recipe, link: Link, vitals: Any, number: int) -> None:
        self._link, self._vitals, self._number = link, vitals, number
        self._jobs = Jobs()
        self._sending = threading.Lock()
        self._flushing = False
        self._weigh_at = monotonic() + 0.05  # not while its first batches are awaited
        self._alone = threading.Semaphore(0)
        self._failure: RemoteError | None = None
        try:
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(number)
        except Exception as error:
            self._failure = RemoteError.of(error, number)
        self._sender = Sender()  # only now, since that function may change the user
        self._maker = maker_for(recipe, self._sender, None, vitals, {})

    def run(self) -> None:
        maker, orders = self._maker, self._orders()
        if maker.reads_ahead:  # a second thread starts later reads, and sees the link close
            heard = SimpleQueue[Any]()
            self._jobs.spawn("listener", lambda: self._listen(heard))
            orders = iter(heard.get, None)
        try:
            self._vitals[SINCE] = monotonic()
            for ticket, order in orders:
                self._vitals[SINCE] = monotonic() + getattr(order, "pause", 0)
                self._vitals[OFFSET], self._vitals[TICKET] = -1, ticket
                outcome = Outcome(error=self._failure) if self._failure else maker.make(order)
                self._vitals[OFFSET] = -1
                if ticket:
                    self._reply(ticket, outcome)
                self._vitals[SINCE], self._vitals[TICKET] = monotonic(), 0
                if getattr(order, "careful", False):
                    self._alone.release()
                if self._vitals[SINCE] > self._weigh_at:
                    self._weigh()
        finally:
            if not self._vitals[MEMORY]:  # or the shares of those that have left would seem growth
                self._weigh()
            maker.close()

    def _weigh(self) -> None:
        since, vitals = thread_time(), self._vitals
        vitals[MEMORY] = anonymous_memory(os.getpid())
        vitals[FIRST_MEMORY] = vitals[FIRST_MEMORY] or vitals[MEMORY]
        self._weigh_at = monotonic() + max((thread_time() - since) / _WEIGHING, 0.1)

    def _orders(self) -> Iterator[tuple[int, Any]]:
        orders: deque[tuple[int, Any]] = deque()
        with contextlib.suppress(EOFError), Selector() as selector:
            selector.register(self._link.socket, selectors.EVENT_READ)
            while True:
                orders += self._link.receive()  # also to see the link close between two batches
                if orders:
                    yield orders.popleft()
                else:
                    selector.select()

    def _listen(self, heard: SimpleQueue[Any]) -> None:
        try:
            for ticket, order in self._orders():
                if order == CALL_OFF:
                    self._maker.call_off()
                    continue
                if not self._failure:
                    self._maker.prepare(order)
                heard.put((ticket, order))
                if getattr(order, "careful", False):  # so that a death can only be its doing
                    self._alone.acquire()
        finally:
            self._maker.interrupt()
            heard.put(None)

    def _reply(self, ticket: int, outcome: Outcome) -> None:
        batch, outcome.batch, message = outcome.batch, None, None
        if outcome.error is None and not (outcome.exhausted or outcome.is_hollow):
            try:
                message = self._sender.pack(batch)
            except Exception as error:
                outcome.error = error
        if isinstance(outcome.error, BaseException):
            outcome.error = RemoteError.of(outcome.error, self._number, outcome.index)
        outcome.bad = [(i, RemoteError.of(error, self._number, i)) for i, error in outcome.bad]
        with self._sending:
            self._link.send((ticket, outcome, message))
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
