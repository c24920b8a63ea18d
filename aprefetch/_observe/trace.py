"""`trace`: every stage's timeline, as Chrome trace JSON."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from . import timeline

MAX_EVENTS = 200_000  # about 30 MB


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record every stream in the process, and write the timeline to `path`, for Perfetto.

    Only the last 200,000 events are kept. The file is written even if the block raises.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, such as 'trace.json', not {path!r}")
    with open(path, "w", encoding="utf-8") as file:  # a bad path fails before the run, not after
        recording: timeline.Recording = deque(maxlen=MAX_EVENTS)
        origin = perf_counter()
        timeline.recordings.append(recording)
        try:
            yield
        finally:
            timeline.recordings[:] = [r for r in timeline.recordings if r is not recording]
            events = (json.dumps(event) for event in _chrome_events(recording.copy(), origin))
            file.write('{"displayTimeUnit": "ms", "traceEvents": [\n' + next(events))
            file.writelines(",\n" + event for event in events)
            file.write("\n]}\n")


def _chrome_events(recording: timeline.Recording, origin: float) -> Iterator[dict[str, Any]]:
    pid = os.getpid()
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": "aprefetch"}}
    tracks: dict[str, int] = {}
    for event in recording:
        if isinstance(event, timeline.Level):
            yield {
                "ph": "C",
                "name": f"{event.track} queue",
                "pid": pid,
                "ts": (event.time - origin) * 1e6,
                "args": {"batches": event.queued},
            }
            continue
        if event.track not in tracks:
            tid = tracks[event.track] = len(tracks) + 1
            name = {"name": event.track}
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": name}
        if isinstance(event, timeline.Decision):
            place = {"pid": pid, "tid": tracks[event.track], "ts": (event.time - origin) * 1e6}
            yield {"ph": "i", "name": event.what, "args": {"why": event.why}} | place
            continue
        yield {
            "ph": "X",
            "name": event.stage,
            "pid": pid,
            "tid": tracks[event.track],
            "ts": (event.start - origin) * 1e6,
            "dur": (event.end - event.start) * 1e6,
            "args": {"batch": event.batch},
        }
