"""Show where a hung worker is stuck. `faulthandler` can, even while the GIL is held."""

import faulthandler
import os
import signal
import socket
import sys
from itertools import takewhile
from multiprocessing.connection import wait
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_MOST_THREADS, _MOST_FRAMES = 3, 8


def dump_when_asked_to_stop(end: socket.socket | None) -> None:
    """Call this in the worker, after `stopping.listen`."""
    if end is not None and sys.platform != "win32":
        end.setblocking(False)
        faulthandler.register(signal.SIGURG, end.detach(), chain=True)


def read(end: socket.socket | None) -> str:
    """Return the frames that are not ours, as lines to add to a message."""
    dump = b""
    while end and wait([end], 0.2 if dump else 2) and (more := end.recv(2**16)):
        dump += more
    threads = (block.splitlines()[1:] for block in dump.decode(errors="replace").split("\n\n"))
    stacks = (list(takewhile(lambda frame: _PACKAGE not in frame, each)) for each in threads)
    theirs = {"\n".join(each[:_MOST_FRAMES]): None for each in stacks if each and not _idles(each)}
    return "".join(f"\nIt was stuck at, innermost first:\n{x}" for x in [*theirs][:_MOST_THREADS])


def _idles(stack: list[str]) -> bool:
    return all(
        any(name in frame for name in ("/selectors.py", "/connection.py")) for frame in stack
    )
