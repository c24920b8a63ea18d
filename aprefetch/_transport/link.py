"""Messages over a socket, where sending never blocks.

Two sides that both send large messages would otherwise wait for each other. What does not fit in
the socket stays in an outbox, for its owner to flush. Each link has its own socket and shares no
lock, so a process that dies leaves a true end of file and strands nothing.
"""

import contextlib
import pickle
import selectors
import socket
import struct
from collections import deque
from typing import Any
from weakref import WeakSet

from .._sync import process

Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # holds no descriptor
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a program may have made that signal fatal
_LENGTH = struct.Struct("!Q")
_CHUNK = 2**18
_private: WeakSet[socket.socket] = WeakSet()


def keep_from_forks(end: socket.socket) -> socket.socket:
    """Close a socket in forked children, which would hide its closing from the other side."""
    _private.add(end)
    return end


def _close_inherited() -> None:
    for end in list(_private):
        end.close()


process.child_resets.append(_close_inherited)


def framed(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Link:
    """One end. One thread at a time may send, and one may receive."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        if end.family in (socket.AF_INET, socket.AF_INET6):  # as a pair is on Windows
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = keep_from_forks(end)
        self.outbox: deque[memoryview] = deque()
        self._inbox = bytearray()
        self._chunk = memoryview(bytearray(_CHUNK))

    def send(self, message: Any) -> None:
        self.outbox.append(memoryview(framed(message)))
        self.flush()

    def flush(self) -> None:
        try:
            while self.outbox:
                sent = self.socket.send(self.outbox[0], NO_SIGPIPE)
                if sent < len(self.outbox[0]):
                    self.outbox[0] = self.outbox[0][sent:]
                else:
                    self.outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:  # the other side has gone, as `receive` will say
            self.outbox.clear()

    def receive(self) -> list[Any]:
        """Return the whole messages that have come. Raise EOFError once no more can."""
        count = _CHUNK
        while count == _CHUNK:
            try:
                count = self.socket.recv_into(self._chunk)
            except BlockingIOError:
                break
            except OSError:
                count = 0
            self._inbox += self._chunk[:count]
        messages, inbox = [], self._inbox
        while len(inbox) >= _LENGTH.size:
            if len(inbox) < (end := _LENGTH.size + _LENGTH.unpack_from(inbox)[0]):
                break
            data = inbox[_LENGTH.size : end]
            del inbox[:end]
            messages.append(pickle.loads(data))
        if not (count or messages):
            raise EOFError
        return messages

    def wait(self, events: int = selectors.EVENT_READ, timeout: float | None = None) -> None:
        with contextlib.suppress(ValueError), Selector() as selector:  # it may have been closed
            selector.register(self.socket, events)
            selector.select(timeout)

    def close(self) -> None:
        self.socket.close()
