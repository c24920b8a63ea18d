"""Put items into a channel from another process.

A put sends the item and waits for the answer, so the channel's bound and overflow hold, and an item
whose put has returned is in the channel whatever becomes of its sender. An async put may be
cancelled, so it is only promised a place, and takes it by sending `COMMIT`, which needs no answer.
Hanging up withdraws whatever is unfinished.
"""

import asyncio
import contextlib
import errno
import hmac
import os
import secrets
import socket
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import anyio

from .._batch.tree import Flat, flatten
from .._device.download import Download
from .._device.to_host import to_host
from .._errors import Overloaded
from .._sync.run import run_now
from .._sync.waiting import Condition, running_loop, sleep_until, sleep_until_async
from .._transport.link import NO_SIGPIPE, framed, keep_from_forks
from .._transport.sender import Sender
from .handshake import GREETING, SIZE, WELCOME, is_this_users, proof
from .item import Item

T = TypeVar("T")
PROMISED, COMMIT, ADDED = b"P", b"C", b"A"
FULL, FAILED = b"F", b"E"  # a message follows
_GREETING_WAIT, _ATTEMPTS = 60.0, 5  # seconds; a channel hangs up on a sender that is slow to prove


class ChannelSender(Generic[T]):
    """One end of a `Channel`, for an actor in another process on this machine."""

    def __init__(self, family: int, address: Any, secret: bytes) -> None:
        self._contact = family, address, secret
        self._lines: dict[tuple[int, bool], _Line] = {}  # by process, and by whether it blocks
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ChannelSender, self._contact

    async def put(self, item: T) -> None:
        """Add an item. If this is cancelled, the item was not added."""
        running_loop()
        line, flat = self._line(blocks=False), Flat(item)
        with line.place() as turn:
            if _is_away(flat):
                item = await to_host(item)
            else:
                item = Item(item, flat, snapshot=not line.is_first(turn)).accept()
            await sleep_until_async(turn, lambda: line.is_first(turn))
            await line.put(item)

    def put_sync(self, item: T) -> None:
        """Add an item, blocking while `put` would wait."""
        line, flat = self._line(blocks=True), Flat(item)
        if _is_away(flat):
            item = Download(flatten(item)).finish()
        else:
            item = Item(item, flat, snapshot=False).accept()
        with line.place() as turn:
            sleep_until(turn, lambda: line.is_first(turn))
            run_now(line.put, item)

    def close(self) -> None:
        """Close this end. The channel, and other copies of this sender, stay open."""
        self._closed = True
        for line in list(self._lines.values()):
            line.close()

    __del__ = close

    def _line(self, *, blocks: bool) -> "_Line":
        if self._closed:
            raise anyio.ClosedResourceError("this sender is closed")
        key = os.getpid(), blocks
        return self._lines.get(key) or self._lines.setdefault(key, _Line(self._contact, blocks))


class _Line:
    """One connection, on which puts take turns. If it `blocks`, its coroutines never suspend."""

    def __init__(self, contact: tuple[int, Any, bytes], blocks: bool) -> None:
        self._contact, self._blocks = contact, blocks
        self._turns: deque[Condition] = deque()
        self._end: socket.socket | None = None
        self._sender: Sender | None = None
        self._is_closed = False

    @contextlib.contextmanager
    def place(self) -> Iterator[Condition]:
        self._turns.append(turn := Condition())
        try:
            yield turn
        finally:
            self._turns.remove(turn)
            with contextlib.suppress(IndexError):
                self._turns[0].notify()
            if self._is_closed:
                self.close()

    def is_first(self, turn: Condition) -> bool:
        return self._turns[0] is turn

    def close(self) -> None:
        """Puts that are under way go on."""
        self._is_closed = True
        if not self._turns:
            self._hang_up()

    async def put(self, item: Any) -> None:
        self._sender = sender = self._sender or Sender(by_value=True)
        message = framed((sender.pid, sender.pack(item), self._blocks))
        try:
            if not self._blocks:
                await asyncio.sleep(0)
            end = self._end or await self._connect()
            await self._send(end, message)
            if (answer := await self._receive(end, 1024)) == PROMISED:
                end.send(COMMIT, NO_SIGPIPE)  # which fails if the channel has been closed since
            elif answer != ADDED:
                kind = Overloaded if answer[:1] == FULL else RuntimeError
                raise kind(answer[1:].decode(errors="replace"))
        except Overloaded:
            raise
        except (ConnectionError, FileNotFoundError):
            self._hang_up()
            raise anyio.ClosedResourceError("the channel is closed") from None
        except BaseException:
            self._hang_up()
            raise

    async def _connect(self) -> socket.socket:
        for attempt in range(1, _ATTEMPTS + 1):
            self._end = end = keep_from_forks(socket.socket(self._contact[0]))
            end.settimeout(None if self._blocks else 0)  # whatever the process's default
            while (code := end.connect_ex(self._contact[1])) == errno.EAGAIN:
                await asyncio.sleep(0.01)
            if code:
                raise OSError(code, os.strerror(code))
            try:
                return await self._prove(end)
            except ConnectionError:
                end.close()
                if attempt == _ATTEMPTS:
                    raise
            except TimeoutError:
                raise RuntimeError("nothing answers at the channel's address") from None
        raise AssertionError

    async def _prove(self, end: socket.socket) -> socket.socket:
        secret, nonce, heard = self._contact[2], secrets.token_bytes(SIZE), b""
        if is_this_users(end):
            await self._send(end, nonce)
            while len(heard) < len(GREETING) + 2 * SIZE and GREETING.startswith(
                heard[: len(GREETING)]
            ):
                heard += await self._receive(end, 1024, _GREETING_WAIT)
        if not hmac.compare_digest(heard[-SIZE:], proof(secret, b"channel", nonce)):
            raise anyio.ClosedResourceError("the channel is closed, or is another user's")
        await self._send(end, proof(secret, b"sender", heard[-2 * SIZE : -SIZE]))
        await self._receive(end, len(WELCOME))
        return end

    async def _send(self, end: socket.socket, data: bytes) -> None:
        if self._blocks:
            return end.sendall(data, NO_SIGPIPE)
        return await running_loop().sock_sendall(end, data)

    async def _receive(self, end: socket.socket, most: int, timeout: float | None = None) -> bytes:
        if not self._blocks:
            async with asyncio.timeout(timeout):
                data = await running_loop().sock_recv(end, most)
        elif timeout is None:
            data = end.recv(most)
        else:
            end.settimeout(timeout)
            data = end.recv(most)
            end.settimeout(None)
        if not data:
            raise ConnectionError
        return data

    def _hang_up(self) -> None:
        end, self._end, self._sender = self._end, None, None
        if end is not None:
            with contextlib.suppress(OSError):  # uvloop may put off the closing
                end.shutdown(socket.SHUT_RDWR)
            end.close()


def _is_away(flat: Flat) -> bool:
    """Such an item has to come to the host, since it must outlive this process."""
    return any(not getattr(leaf, "is_cpu", True) for leaf in flat.leaves)
