"""An event loop of our own, which goes on while the user's is blocked."""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any

from .run import loop_factory

_TIDY_WAIT = 1.0  # seconds for async generators that were dropped to close


class PrivateLoop:
    """Runs on whichever thread calls `run`, so what is bound to it can outlast a thread."""

    def __init__(self) -> None:
        self.loop = loop_factory()()
        self._running = threading.Lock()

    def run(
        self, coroutine: Coroutine[Any, Any, None], context: contextvars.Context | None = None
    ) -> None:
        with self._running:
            self.loop.run_until_complete(self.loop.create_task(coroutine, context=context))

    def close(self) -> None:
        """Let the tasks that are left finish, or else cancel them."""
        if not self.loop.is_closed():
            self.run(_finish_tasks())
            self.loop.close()


async def _finish_tasks() -> None:
    await asyncio.sleep(0)  # a dropped generator's finalizer starts its task in this turn
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(tasks, timeout=_TIDY_WAIT / 10)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_TIDY_WAIT)
