"""The iterator that a loader gives, to `for`, to `async for` and to a stream."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

from .._sources.reader import END
from .._sync.executor import Executor
from .._sync.threads import Jobs
from .._sync.waiting import on_a_loop, wait_for_future
from .._torch_private.dynamo import untraced
from .core import Core, Reception, plain_reception
from .passes import LoaderPass
from .routes import Direct, Piped
from .scheduling.equal_steps import EqualSteps
from .workers.crew import Crew


@untraced
class LoaderIterator:
    """One pass, or with persistent workers one after another. Dropping it ends the pass.

    A traceback keeps the locals of its frames, so `__next__` lets go of `self` on the way out.
    """

    _running: LoaderPass | None = None
    _route: Direct | Piped

    def __init__(self, core: Core, crew: Crew) -> None:
        self._core, self._crew = core, crew

    def begin(self, loader: Any, reception: Reception) -> Self:
        self.close()
        self._running, self._route = self._core.begin(loader, self._crew, reception)
        return self

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """PyTorch's name for starting the next pass of persistent workers."""
        self.begin(loader, plain_reception())

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        running, route = self._running, self._route
        assert running is not None
        steps = None if running.has_finished() else running.steps
        try:
            if steps and not steps.has_begun():
                steps.begin()
            if not (steps and steps.held):
                batch = END if running.has_finished() else route.next()
        except Exception:
            running.count()
            raise
        finally:
            del self
        if steps is not None:
            steps.held = steps.held or [batch]
            if not steps.is_settled():
                steps.settle(route.in_hand())
            batch = _released(steps, running, route)
        if batch is END:
            running.finish()
            route.leave()
            raise StopIteration
        running.count()
        return batch

    async def __anext__(self) -> Any:
        running, route = self._running, self._route
        if not isinstance(route, Piped) or running is None:
            raise TypeError("this iterator is for a plain `for`; use `async for` on the loader")
        steps = None if running.has_finished() else running.steps
        try:
            if steps and not steps.has_begun():
                await _off_the_loop(steps.begin)
            if not (steps and steps.held):
                batch = END if running.has_finished() else await route.next_async()
        except Exception:
            running.count()
            raise
        finally:
            del self
        if steps is not None:
            steps.held = steps.held or [batch]
            if not steps.is_settled():
                await _off_the_loop(partial(steps.settle, route.in_hand()))
            if (batch := _released(steps, running, route)) is END:
                route.leave()
        if batch is END:
            await _off_the_loop(running.finish)
            raise StopAsyncIteration
        running.count()
        return batch

    def __len__(self) -> int:
        assert self._running is not None
        return len(self._running.settings.index_sampler) - self._running.settings.skipped

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pass cannot be copied or pickled; save the loader's state_dict()")

    def close(self) -> None:
        """End the pass, and wait for its clean-up."""
        if (running := self._running) is not None:
            self._route.leave()
            running.close()
            self._route.join()
            running.wait_until_closed()

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        if (running := self._running) is not None:
            self._route.leave()
            await _off_the_loop(running.close)
            await _off_the_loop(running.wait_until_closed)
            if isinstance(self._route, Piped):
                await self._route.join_async()

    def interrupt(self) -> None:
        """Cut short a wait on another thread."""
        if (running := self._running) is not None:
            running.interrupt(patiently=True)
            if isinstance(self._route, Piped):
                self._route.leave()

    def goes_on(self) -> bool:
        return self._running is not None and not self._running.is_broken

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or (running := self._running) is None:
            return
        self._route.leave()
        if not (on_a_loop() and running.is_open() and isinstance(self._route, Piped)):
            running.close()
            return
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            Jobs().spawn("clean-up", running.close)


def _released(steps: EqualSteps, running: LoaderPass, route: Direct | Piped) -> Any:
    if (batch := steps.release(route.in_hand)) is not END:
        if running.is_at_its_length():  # some loops then ask for no more, and keep the iterator
            steps.leave()
    elif steps.held.pop() is not END:
        route.drop_the_rest()
    return batch


async def _off_the_loop(call: Callable[[], object]) -> None:
    await wait_for_future(future := Executor(Jobs()).submit("clean-up", call))
    future.result()
