"""Read a sync source on the producer's thread, in a way that another thread can cut short."""

from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any

from torch.utils.data import DataLoader

from .._torch_private import WorkerPool, persistent_iterator
from .claims import Claim
from .sources import PushSource
from .threads import Crew
from .waiting import Bell
from .workers import Supervisor, one_start_at_a_time


class Reader:
    def __init__(self, source: Any, claim: Claim, crew: Crew) -> None:
        self.source = source
        self.bell: Bell = SimpleQueue()
        self.iterator: Any = None
        self._claim = claim
        self._crew = crew
        self._supervisor: Supervisor | None = None

    def open(self, *, resume: bool = False) -> Callable[[], Any]:
        """Return the function that reads one batch. To `resume` is to skip `iter()`."""
        source = self.source
        if isinstance(source, PushSource):
            self.iterator = source
            return lambda: source._read(lambda: self._claim.ending, self.bell)
        if resume:
            self.iterator = source
        elif isinstance(source, DataLoader) and source.num_workers:
            self._start_workers()
        else:
            self.iterator = iter(source)
        if self._supervisor is not None:
            return self._read_from_workers
        return self.iterator.__next__  # type: ignore[no-any-return]

    def interrupt(self) -> None:
        self.bell.put(None)
        if (supervisor := self._supervisor) is not None:
            supervisor.end_pass()

    def close(self) -> None:
        """Tear down what `open` made. A source that is its own iterator stays the user's."""
        iterator, self.iterator = self.iterator, None
        supervisor, self._supervisor = self._supervisor, None
        if supervisor is not None:
            supervisor.shut_down(self.source)
        elif iterator is not self.source and isinstance(iterator, Generator):
            iterator.close()

    def _start_workers(self) -> None:
        if (running := persistent_iterator(self.source)) is None:
            with one_start_at_a_time():
                self.iterator = iter(self.source)
        else:
            self._supervise(running)  # iter() waits for these workers, which may be stuck or dead
            iterator = self._unless_workers_fail(self.source.__iter__)
            if persistent_iterator(self.source) is running:
                self.iterator = iterator
                return
            self.close()  # the loader has replaced them
            self.iterator = iterator
        self._supervise(self.iterator)

    def _supervise(self, iterator: Any) -> None:
        if (pool := WorkerPool.behind(iterator)) is not None:
            self._supervisor = Supervisor(pool, self._crew)
            if self._claim.ending:
                self.interrupt()

    def _read_from_workers(self) -> Any:
        return self._unless_workers_fail(self.iterator.__next__)

    def _unless_workers_fail(self, call: Callable[[], Any]) -> Any:
        supervisor = self._supervisor
        if supervisor is None:
            return call()
        supervisor.reading = True
        try:
            result = None if supervisor.failure else call()
        except Exception as error:
            supervisor.reading = False
            if isinstance(error, EOFError | ConnectionError | FileNotFoundError):
                supervisor.wait_for_verdict()  # a dying worker breaks its connections first
            if not supervisor.failure:
                raise
        finally:
            supervisor.reading = False
        if supervisor.failure:  # whatever came through the pipe since is noise
            raise RuntimeError(supervisor.failure)
        return result
