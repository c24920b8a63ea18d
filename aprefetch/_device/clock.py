"""Add up the time that a transform's kernels take, which the host does not wait for."""

import os
import threading
from collections import deque

from .ordering import Event


class DeviceClock:
    """Sums what the device needed beyond the host's time. Reading it never waits."""

    def __init__(self) -> None:
        self._total = 0.0
        self._spans: deque[tuple[Event, Event, float]] = deque()
        self._reading = threading.Lock()
        self._pid = os.getpid()

    def add(self, start: Event, end: Event, on_host: float) -> None:
        self.read()
        self._spans.append((start, end, on_host))

    def read(self) -> float:
        """Return the seconds of the spans that have ended."""
        if self._spans and self._pid == os.getpid() and self._reading.acquire(blocking=False):
            try:
                while self._spans and self._spans[0][1].query():
                    start, end, on_host = self._spans.popleft()
                    self._total += max(start.elapsed_time(end) / 1e3 - on_host, 0.0)
            finally:
                self._reading.release()
        return self._total
