"""Put items into a channel from another process.

A put sends the item and waits for the answer, so the channel's bound and overflow hold, and an item
whose put has returned is in the channel whatever becomes of its sender. An async put, which may be
cancelled, first asks for a place and then commits. Hanging up withdraws whatever is unfinished.

The socket has no file, so nothing is left behind, and anyone on the machine could connect. A client
must send the channel's secret before anything is unpickled, and a sender unpickles nothing.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import anyio

from .._batch.tree import Flat, flatten
from .._device.download import Download
from .._errors import Overloaded
from .._sync.waiting import running_loop
from .._transport.link import framed, keep_from_forks
from .._transport.sender import Sender
from .item import Item

T = TypeVar("T")
SECRET_BYTES = 32
GRANTED, ADDED, FULL, FAILED = b"G", b"A", b"F", b"E"  # the last two precede a message
_COMMIT = framed(None)
_MOST_IDLE = 32  # connections; each costs the channel's process a descriptor


class ChannelSender(Generic[T]):
    """One end of a `Channel`, for an actor in another process on this machine."""

    def __init__(self, family: int, address: Any, secret: bytes) -> None:
        self._contact = family, address, secret
        self._idle: list[tuple[socket.socket, Sender]] = []  # each put has a connection to itself
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ChannelSender, self._contact

    async def put(self, item: T) -> None:
        """Add an item. If this is cancelled, the item was not added."""
        loop = running_loop()
        with self._connection() as (end, sender):
            message = framed((sender.pid, sender.pack(_portable(item)), False))
            await asyncio.sleep(0)
            end.setblocking(False)
            await loop.sock_sendall(end, message)
            answer = await loop.sock_recv(end, 1024)
            end.setblocking(True)
            if answer == GRANTED:  # the rest takes one trip, and must not be cancelled
                end.sendall(_COMMIT)
                answer = end.recv(1024)
            _raise_unless_added(answer)

    def put_sync(self, item: T) -> None:
        """Add an item, blocking while `put` would wait."""
        with self._connection() as (end, sender):
            end.sendall(framed((sender.pid, sender.pack(_portable(item)), True)))
            _raise_unless_added(end.recv(1024))

    def close(self) -> None:
        """Close this end. The channel, and other copies of this sender, stay open."""
        self._closed = True
        while self._idle:
            self._idle.pop()[0].close()

    __del__ = close

    @contextlib.contextmanager
    def _connection(self) -> Iterator[tuple[socket.socket, Sender]]:
        if self._closed:
            raise anyio.ClosedResourceError("this sender is closed")
        end, sender, reusable = *self._idle_or_new(), False
        try:
            if sender is None:
                end.settimeout(None)  # whatever the process's default
                end.connect(self._contact[1])
                end.sendall(self._contact[2])
            yield (connection := (end, sender or Sender(by_value=True)))
            reusable = True
        except Overloaded:
            reusable = True
            raise
        except ConnectionError:
            raise anyio.ClosedResourceError("the channel is closed") from None
        finally:
            keeps = reusable and not self._closed and len(self._idle) < _MOST_IDLE
            self._idle.append(connection) if keeps else end.close()

    def _idle_or_new(self) -> tuple[socket.socket, Sender | None]:
        with contextlib.suppress(IndexError):
            while (idle := self._idle.pop())[1].pid != os.getpid():  # a fork has closed it
                pass
            return idle
        return keep_from_forks(socket.socket(self._contact[0])), None


def _portable(item: Any) -> Any:
    """Detach an item and bring it to the host, since it must outlive this process."""
    flat = Flat(item)
    if any(not getattr(leaf, "is_cpu", True) for leaf in flat.leaves):
        return Download(flatten(item)).finish()
    return Item(item, flat, snapshot=False).accept()


def _raise_unless_added(answer: bytes) -> None:
    if not answer:
        raise ConnectionError
    if answer != ADDED:
        kind = Overloaded if answer[:1] == FULL else RuntimeError
        raise kind(answer[1:].decode(errors="replace"))
