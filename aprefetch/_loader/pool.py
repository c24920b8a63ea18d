"""The parent's side of the workers: start them, talk to them, replace the dead, and stop them.

It has no thread. Whoever wants a batch calls `poll`, which also notices a death at once, as the end
of that worker's link.

Invariant: each task that has no outcome is in exactly one worker's `tasks`. An exception from a
signal handler can break that, so `changing` is set around each change, and a pool that is found
with it set is not used again.
"""

import contextlib
import itertools
import multiprocessing.connection
import os
import selectors
import socket
import warnings
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from .._sources.workers import describe_death, one_start_at_a_time
from .._sync import process, stopping
from .._sync.stopping import GRACE
from .._transport.link import Link, Selector, keep_from_forks
from .._transport.receiver import Receiver
from . import worker as child
from .settings import Settings
from .tasks import Task, blame
from .work import Outcome

_LIVENESS = 0.25  # seconds; a dead worker's link stays open if some other process has inherited it


class _Remote:
    """One process, and what it has been asked for."""

    def __init__(self, settings: Settings, number: int, seed: int) -> None:
        with one_start_at_a_time():
            ours, theirs = socket.socketpair()
            self.link = Link(ours)
            self.give, self.tickets = socket.socketpair()
            keep_from_forks(self.give).setblocking(False)
            self.tickets.setblocking(False)
            arguments = settings.recipe, theirs, self.tickets, number, settings.num_workers, seed
            context = settings.context or torch.multiprocessing
            self.process = context.Process(target=child.main, args=arguments, daemon=True)
            try:
                with theirs:
                    process.start_worker(self.process, context)
            except BaseException:
                self.hang_up()
                raise
        keep_from_forks(self.tickets)
        self.receiver = Receiver(self.process.pid)
        self.tasks: dict[int, Task] = {}
        self.backlog: deque[tuple[int, Any]] = deque()  # a socket holds only some 200 tickets

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.backlog:
                if ticket := self.backlog[0][0]:
                    self.give.send(child.TICKET.pack(ticket))
                self.link.send(self.backlog.popleft())
        self.link.flush()

    def take_back(self) -> Task | None:
        """Return the oldest task that the worker has not begun."""
        ticket = child.take_ticket(self.tickets)
        while not ticket and self.backlog and self.backlog[0][0]:
            ticket = self.backlog.popleft()[0]
        return None if ticket is None else self.tasks.pop(ticket, None)

    def hang_up(self) -> None:
        while child.take_ticket(self.tickets):
            pass
        with contextlib.suppress(OSError):
            self.link.socket.shutdown(socket.SHUT_RDWR)
        for end in (self.link.socket, self.give, self.tickets):
            end.close()


class Pool:
    """A loader's workers."""

    def __init__(self, settings: Settings, base_seed: int) -> None:
        self.settings, self.base_seed = settings, base_seed
        self.pid = os.getpid()
        self.workers: list[_Remote] = []
        self.guesses: deque[Task] = deque()  # the first batches of the next epoch
        self.failure: str | None = None
        self.changing = self.closed = self.is_stuck = False
        self.on_outcome: Callable[[Task], None] | None = None
        self._numbers = itertools.count(1)
        self._replaced = 0
        self._checked = perf_counter()
        self._selector = Selector()
        self._alarm, self._raise_alarm = map(keep_from_forks, socket.socketpair())
        self._raise_alarm.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        process.services.add(self)

    def is_usable(self) -> bool:
        return not (self.closed or self.changing or self.failure) and self.pid == os.getpid()

    def send(self, number: int, order: Any) -> None:
        worker = self._worker(number)
        worker.backlog.append((0, order))
        worker.flush()

    def submit(self, task: Task, number: int) -> None:
        worker, was_changing = self._worker(number), self.changing
        self.changing = True
        task.worker, ticket = number, next(self._numbers)
        worker.tasks[ticket] = task
        worker.backlog.append((ticket, task.order))
        worker.flush()
        self.changing = was_changing

    def start_all(self) -> None:
        self._worker(self.settings.num_workers - 1)

    def loads(self) -> list[int]:
        """Return how many tasks each worker has."""
        counts = [len(worker.tasks) for worker in self.workers]
        return counts + [0] * (self.settings.num_workers - len(counts))

    def balance(self) -> None:
        """Give a worker with nothing to do a task that waits behind another's."""
        loads = self.loads()
        if min(loads) == 0 and max(loads) > 1:
            busy = [worker for worker in self.workers if len(worker.tasks) > 1]
            self.changing = True
            for worker in sorted(busy, key=lambda worker: next(iter(worker.tasks))):
                if (task := worker.take_back()) is not None:
                    self.submit(task, loads.index(0))
                    break
            self.changing = False

    def call_off(self) -> None:
        """Drop every task that can still be dropped. The others' outcomes will be ignored."""
        self.guesses.clear()
        for number, worker in enumerate(self.workers):
            while worker.take_back() is not None:
                pass
            if worker.tasks and self.settings.recipe.concurrency:
                self.send(number, child.CALL_OFF)

    def wake(self) -> None:
        """Make `poll` return. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._raise_alarm.send(b"!")

    def poll(self, timeout: float) -> bool:
        """Wait for the workers, and deal with what they say. Return whether a batch came."""
        for worker in self.workers:
            if (worker.link.outbox or worker.backlog) and not self.failure:
                self.changing = True
                worker.flush()
                self.changing = False
                timeout = min(timeout, 0.001)
        ready = self._selector.select(min(timeout, _LIVENESS))
        self.changing, came = True, False
        for key, _ in ready:
            if key.data is None:
                self._alarm.recv(4096)
            else:
                came |= self._hear(key.data)
        if perf_counter() > self._checked + _LIVENESS:
            self._checked = perf_counter()
            for number, worker in enumerate(self.workers):
                if not (self.failure or worker.process.is_alive()):
                    self._bury(number)
        self.changing = False
        return came

    def close(self) -> None:
        """Let the workers finish their sample, and end those that take too long."""
        if self.closed or self.pid != os.getpid():
            return
        self.abort()
        stopping.ask(processes := [worker.process for worker in self.workers])
        stopping.force(stopping.still_running(processes, 0.05 if self.is_stuck else GRACE))
        self.workers, self.closed = [], True
        self.guesses.clear()
        self._selector.close()
        self._alarm.close()
        self._raise_alarm.close()

    def _worker(self, number: int) -> _Remote:
        """Workers start as they are first needed, so the first is busy while the next forks."""
        while len(self.workers) <= number:
            self.workers.append(self._start(len(self.workers), self.base_seed))
        return self.workers[number]

    def _start(self, number: int, seed: int) -> _Remote:
        worker = _Remote(self.settings, number, seed)
        self._selector.register(worker.link.socket, selectors.EVENT_READ, number)
        return worker

    def _hear(self, number: int) -> bool:
        worker, came = self.workers[number], False
        try:
            for ticket, outcome, message in worker.link.receive():
                task = worker.tasks[ticket]
                if isinstance(outcome, int):
                    task.reading = outcome
                    continue
                if message is not None:
                    self._unpack(worker, outcome, message, task.to_gpu)
                del worker.tasks[ticket]
                task.outcome, came = outcome, True
                if self.on_outcome is not None:
                    self.on_outcome(task)
        except EOFError:
            self._bury(number)
        return came

    def _unpack(self, worker: _Remote, outcome: Outcome, message: Any, to_gpu: bool) -> None:
        try:
            outcome.batch = worker.receiver.unpack(message, to_gpu=to_gpu)
        except Exception as error:
            if multiprocessing.connection.wait([worker.process.sentinel], 0.1):
                raise EOFError from None  # its memory went with it
            outcome.error = error

    def _bury(self, number: int) -> None:
        dead, recipe = self.workers[number], self.settings.recipe
        with contextlib.suppress(KeyError):
            self._selector.unregister(dead.link.socket)
        dead.process.join(GRACE)
        dead.process.kill()
        how, tasks = describe_death(dead.process), list(dead.tasks.values())
        if failure := blame(tasks, how, recipe):
            self.failure = self.failure or failure
            return
        dead.hang_up()
        self._replaced += 1
        # The dead one's seed would repeat the augmentation of the epoch's first batches.
        seed = self.base_seed + self._replaced * self.settings.num_workers
        self.workers[number] = self._start(number, seed)
        for task in tasks:
            self.submit(task, number)
        self.changing = False
        warnings.warn(
            f"{how}; it was replaced, and its batches are made again", RuntimeWarning, stacklevel=1
        )
        self.changing = True

    def abort(self) -> None:
        self.failure = self.failure or "the DataLoader's workers have been stopped"
        self.wake()
        for worker in self.workers:
            worker.hang_up()

    def in_forked_child(self) -> None:
        self.workers, self.closed = [], True
        self.guesses.clear()
