"""The parent's side of the workers: start them, talk to them, and stop them.

It has no thread. Whoever wants a batch calls `poll`, which also notices a death at once, as the end
of that worker's link. What to do about one is the caller's affair.

Invariant: each task that has no outcome is in exactly one worker's `tasks`. An exception from a
signal handler can break that, so a pool whose change was cut short is not used again.
"""

import contextlib
import itertools
import multiprocessing.connection
import os
import selectors
import socket
from collections.abc import Iterator
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import torch

from ..._sources.workers import describe_death, one_start_at_a_time
from ..._sync import process, stopping
from ..._transport.link import NO_SIGPIPE, Link, Selector, keep_from_forks
from ..._transport.receiver import Receiver
from ..making.work import OFFSET, SINCE, TICKET, VITALS, Task
from ..settings import Recipe
from . import process as child
from . import stacks
from .memory import Gauge

_LIVENESS = 0.25  # seconds; a dead worker's link stays open if some other process has inherited it
_START_UP = 60.0  # seconds, beyond the timeout, for a new process to import and set itself up


class Began(NamedTuple):
    """What a worker has in hand."""

    task: Task
    offset: int | None  # of the sample


class Lost(NamedTuple):
    """A worker that has died, until it is replaced."""

    how: str
    tasks: list[Task]
    began: Began | None
    by_ctrl_c: bool
    stuck_at: str | None = None  # if it was killed as hung, the lines that show where


class _Worker:
    """One process, and what it has been asked for."""

    def __init__(
        self, recipe: Recipe, context: Any, identity: child.Identity, shows_stacks: bool
    ) -> None:
        with one_start_at_a_time():
            ours, theirs = socket.socketpair()
            self.link, self.vitals = Link(ours), context.RawArray("d", len(VITALS))
            self.vitals[SINCE] = monotonic() + _START_UP
            pair: Any = socket.socketpair() if shows_stacks else (None, None)
            self.stacks, dumps = pair
            arguments = [recipe], theirs, self.vitals, identity, dumps
            self.process = context.Process(target=child.main, args=arguments, daemon=True)
            try:
                with theirs, dumps or contextlib.nullcontext():
                    process.start_worker(self.process, context)
            except BaseException:
                self.hang_up()
                raise
        self.process.vitals = self.vitals  # which must not be reused while it may be written
        self.receiver = Receiver(self.process.pid)
        self.tasks: dict[int, Task] = {}  # by ticket

    def began(self) -> Began | None:
        task, offset = self.tasks.get(int(self.vitals[TICKET])), self.vitals[OFFSET]
        return None if task is None else Began(task, None if offset < 0 else int(offset))

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.link.socket.shutdown(socket.SHUT_RDWR)
        self.link.close()
        if self.stacks is not None:
            self.stacks.close()


class Pool:
    """A loader's workers, by id."""

    def __init__(self, recipe: Recipe, context: Any, *, shows_stacks: bool) -> None:
        self.lost: dict[int, Lost] = {}
        self.slept = 0.0  # seconds that `poll` has waited
        self._shows_stacks = shows_stacks
        self._recipe, self._context = recipe, context or torch.multiprocessing
        self._pid = os.getpid()
        self._workers: dict[int, _Worker] = {}
        self._retired: list[Any] = []  # processes on their way out
        self._is_changing = self._is_closed = False
        self._tickets = itertools.count(1)
        self._checked = perf_counter()
        self._selector = Selector()
        self._alarm, self._raise_alarm = map(keep_from_forks, socket.socketpair())
        self._raise_alarm.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        process.services.add(self)

    def is_whole(self) -> bool:
        return not (self._is_closed or self._is_changing)

    def is_usable(self) -> bool:
        if not self.is_whole() or self.lost:
            return False
        return all(worker.process.is_alive() for worker in self._workers.values())

    def loads(self) -> dict[int, int]:
        """Return how many tasks each worker has."""
        return {number: len(worker.tasks) for number, worker in self._workers.items()}

    def ready(self) -> list[int]:
        """Name those that have finished starting."""
        now = monotonic()
        return [number for number, each in self._workers.items() if each.vitals[SINCE] <= now]

    def gauges(self) -> list[Gauge]:
        return [Gauge(each.process.pid, each.vitals) for _, each in sorted(self._workers.items())]

    def began(self, number: int) -> Began | None:
        return self._workers[number].began()

    def hung(self, timeout: float, waiting_since: float) -> list[int]:
        """Name those that have spent so long on one task, or kept the caller waiting so long."""

        def since(vitals: Any) -> float:
            return float(vitals[SINCE] if vitals[TICKET] else max(vitals[SINCE], waiting_since))

        busy = (
            each for each in self._workers.items() if each[1].tasks and each[0] not in self.lost
        )
        return [number for number, worker in busy if monotonic() - since(worker.vitals) > timeout]

    def kill_hung(self, number: int, timeout: float) -> None:
        """Let it unwind if it can, and count it as lost."""
        with self._changing():
            worker = self._workers[number]
            began = worker.began()
            stopping.ask([worker.process])
            stuck_at = stacks.read(worker.stacks)
            stopping.end(worker.process)
            self._selector.unregister(worker.link.socket)
            how = f"DataLoader worker (pid {worker.process.pid}) timed out after {timeout} seconds"
            self.lost[number] = Lost(how, list(worker.tasks.values()), began, False, stuck_at)

    def add(self, identity: child.Identity) -> None:
        with self._changing():
            worker = _Worker(self._recipe, self._context, identity, self._shows_stacks)
            self._workers[identity.id] = worker
            self._selector.register(worker.link.socket, selectors.EVENT_READ, identity.id)

    def retire(self, number: int) -> None:
        """Let a worker go. Its tasks get no outcome."""
        with self._changing():
            worker = self._workers.pop(number)
            if self.lost.pop(number, None) is None:
                self._selector.unregister(worker.link.socket)
            worker.hang_up()
            self._retired = [*(x for x in self._retired if x.is_alive()), worker.process]

    def replace(self, identity: child.Identity) -> None:
        self.retire(identity.id)
        self.add(identity)

    def submit(self, number: int, task: Task) -> None:
        if number in self.lost:  # its successor gets the task
            self.lost[number].tasks.append(task)
            task.was_submitted = True
            return
        worker, was_changing, self._is_changing = self._workers[number], self._is_changing, True
        worker.tasks[ticket := next(self._tickets)], task.was_submitted = task, True
        try:
            worker.link.send((ticket, task.order))
        except Exception as error:  # its indices cannot be pickled
            worker.tasks.pop(ticket).fail(error)
        self._is_changing = was_changing

    def tell(self, number: int, order: Any) -> None:
        """Send an order that has no outcome."""
        with self._changing():
            self._workers[number].link.send((0, order))

    def call_off(self) -> None:
        """Cancel the reads that run in the background."""
        for number in self._workers:
            self.tell(number, child.CALL_OFF)

    def wake(self) -> None:
        """Make `poll` return. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._raise_alarm.send(b"!", NO_SIGPIPE)

    def poll(self, timeout: float) -> list[Task]:
        """Wait for the workers. Return the tasks that are done, and add the dead to `lost`."""
        for worker in self._workers.values():
            if worker.link.outbox:
                with self._changing():
                    worker.link.flush()
                timeout = min(timeout, 0.001)
        since = perf_counter()
        ready, done = self._selector.select(min(timeout, _LIVENESS)), list[Task]()
        self.slept += perf_counter() - since
        was_changing, self._is_changing = self._is_changing, True
        for key, _ in ready:
            if key.data is None:
                self._alarm.recv(4096)
            else:
                self._hear(key.data, done)
        if perf_counter() > self._checked + _LIVENESS:
            self._checked = perf_counter()
            for number, worker in self._workers.items():
                if not (number in self.lost or worker.process.is_alive()):
                    self._lose(number)
        self._is_changing = was_changing
        return done

    def close(self, patience: float = stopping.GRACE) -> None:
        """Let the workers finish their sample, and end those that take too long."""
        if self._pid != os.getpid():
            return
        self.abort()
        processes = [*(worker.process for worker in self._workers.values()), *self._retired]
        self._workers, self._retired, self.lost = {}, [], {}
        stopping.ask(processes)
        stopping.force(stopping.still_running(processes, patience))
        self._selector.close()
        self._alarm.close()
        self._raise_alarm.close()

    def abort(self) -> None:
        self._is_closed = True
        self.wake()
        for worker in list(self._workers.values()):
            worker.hang_up()

    def in_forked_child(self) -> None:
        self._is_closed = True

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        was_changing, self._is_changing = self._is_changing, True
        yield
        self._is_changing = was_changing

    def _hear(self, number: int, done: list[Task]) -> None:
        worker = self._workers[number]
        try:
            for ticket, outcome, message in worker.link.receive():
                task = worker.tasks[ticket]
                try:
                    if message is not None:
                        outcome.batch = worker.receiver.unpack(message, to_gpu=task.to_gpu)
                except Exception as error:
                    if multiprocessing.connection.wait([worker.process.sentinel], 0.1):
                        raise EOFError from None  # its memory went with it
                    outcome.error = error
                task.outcome = outcome
                done.append(worker.tasks.pop(ticket))
        except EOFError:
            self._lose(number)

    def _lose(self, number: int) -> None:
        dead = self._workers[number]
        if self._is_closed:
            return
        self._selector.unregister(dead.link.socket)
        dead.process.join(stopping.GRACE)
        dead.process.kill()
        by_ctrl_c = dead.process.exitcode == child.CTRL_C
        how = describe_death(dead.process)
        self.lost[number] = Lost(how, list(dead.tasks.values()), dead.began(), by_ctrl_c)
