"""Who is reading which source, across all streams.

A new reader waits for one that was told to stop but is still inside the source.
"""

import asyncio
import threading
from typing import Any

from . import process
from .waiting import Condition


class Claim:
    lock = threading.Lock()
    _released = Condition()
    _held: dict[int, list["Claim"]] = {}  # noqa: RUF012 - by the id of the source, oldest first

    def __init__(self, source: Any, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.ending = False
        self._key = id(source)
        self._loop = loop
        self._exclusive = getattr(source, "persistent_workers", False) is True

    def __enter__(self) -> None:
        with self.lock:
            self._held.setdefault(self._key, []).append(self)

    def __exit__(self, *_: object) -> None:
        if self._loop is not None and self._loop.is_closed():
            return  # the garbage collector is closing the task, perhaps inside the lock
        with self.lock:
            claims = [claim for claim in self._held.pop(self._key, ()) if claim is not self]
            if claims:
                self._held[self._key] = claims
            self._released.notify()

    def blocked(self) -> Condition | None:
        for earlier in self._held[self._key]:
            if earlier is self or self.ending:
                break
            if earlier._loop is not None and not earlier._loop.is_running():
                continue  # its task may never run again
            if earlier.ending:
                return self._released
            if self._exclusive:
                raise RuntimeError(
                    "another stream is in the middle of a pass over this loader, and with "
                    "persistent_workers=True the two would steal each other's batches; close "
                    "that stream first, give each its own loader, or share one with fan_out"
                )
        return None


def _forget_all() -> None:
    Claim.lock, Claim._released, Claim._held = threading.Lock(), Condition(), {}


process.child_resets.append(_forget_all)
