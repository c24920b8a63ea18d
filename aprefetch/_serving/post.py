"""The channel's side of its senders. `remote.py` describes what they say to each other."""

import contextlib
import secrets
import selectors
import socket
import sys
import time
from collections import deque
from typing import Any

import anyio

from .._errors import Overloaded
from .._sync import process
from .._sync.threads import Jobs
from .._transport.link import Link, Selector, keep_from_forks
from .._transport.receiver import Receiver
from .item import Item
from .mailbox import Mailbox
from .remote import ADDED, FAILED, FULL, GRANTED, SECRET_BYTES, ChannelSender


class _Client:
    """The channel's side of one connection. Calling it says that its turn has come."""

    def __init__(self, end: socket.socket, post: "Post") -> None:
        self.link = Link(end)
        self.secret = b""
        self.receiver: Receiver | None = None
        self.item: Item | None = None
        self.commits = False  # without being asked
        self._post = post

    def __call__(self) -> bool:
        self._post.due.append(self)
        self._post.wake()
        return True

    def answer(self, answer: bytes) -> None:
        with contextlib.suppress(OSError):  # it has gone, as its end of file will say
            self.link.socket.send(answer[:1024])


class Post:
    """The thread that receives for one channel, until that is closed or dropped."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.due: deque[_Client] = deque()
        self._mailbox = mailbox
        self._secret = secrets.token_bytes(SECRET_BYTES)
        if sys.platform == "linux":
            name = f"\0aprefetch-{secrets.token_hex(16)}"
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(name)
            self._listener.listen(socket.SOMAXCONN)
        else:
            self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._contact = self._listener.family, self._listener.getsockname(), self._secret
        self._alarm, self._raise_alarm = socket.socketpair()
        self._selector = Selector()
        self._stopped = False
        for end in (self._listener, self._alarm, self._raise_alarm):
            keep_from_forks(end).setblocking(False)
        for end in (self._listener, self._alarm):
            self._selector.register(end, selectors.EVENT_READ)
        process.services.add(self)
        Jobs().spawn("channel receiver", self._run)

    def sender(self) -> ChannelSender[Any]:
        return ChannelSender(*self._contact)

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._raise_alarm.send(b"!")

    def abort(self) -> None:
        self._stopped = True
        self.wake()

    def in_forked_child(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        try:
            while not self._stopped:
                for key, _ in self._selector.select():
                    if key.fileobj is self._alarm:
                        self._alarm.recv(4096)
                    elif key.fileobj is self._listener:
                        self._accept()
                    else:
                        self._hear(key.data)
                while self.due:
                    self._grant(self.due.popleft())
        except Exception as error:  # or the consumer would wait for ever
            self._mailbox.close(error)
        finally:
            for key in list(self._selector.get_map().values()):
                if key.data is not None:
                    self._hang_up(key.data)
            self._selector.close()
            for end in (self._listener, self._alarm, self._raise_alarm):
                end.close()
            self.due.clear()

    def _accept(self) -> None:
        try:
            end, _ = self._listener.accept()
        except OSError:  # out of descriptors, say; the sender waits, and the others go on
            time.sleep(0.01)
        else:
            self._selector.register(end, selectors.EVENT_READ, _Client(end, self))

    def _hear(self, client: _Client) -> None:
        try:
            if len(client.secret) < SECRET_BYTES:
                return self._check_secret(client)
            for message in client.link.receive():
                self._add(client) if message is None else self._offer(client, *message)
        except BlockingIOError:
            pass
        except Exception as error:
            if not isinstance(error, EOFError):
                client.answer(FAILED + f"the channel could not take the item: {error!r}".encode())
            self._hang_up(client)
        return None

    def _check_secret(self, client: _Client) -> None:
        client.secret += (more := client.link.socket.recv(SECRET_BYTES - len(client.secret)))
        is_whole = len(client.secret) == SECRET_BYTES
        if not more or (is_whole and not secrets.compare_digest(client.secret, self._secret)):
            raise EOFError

    def _offer(self, client: _Client, pid: int, message: Any, commits: bool) -> None:
        client.receiver = client.receiver or Receiver(pid)
        client.item, client.commits = Item.arrived(client.receiver.unpack(message)), commits
        with self._mailbox.lock:
            has_room = self._mailbox.ask(client)
        if has_room:
            self._grant(client)

    def _grant(self, client: _Client) -> None:
        if client.item is not None:
            self._add(client) if client.commits else client.answer(GRANTED)

    def _add(self, client: _Client) -> None:
        item, client.item = client.item, None
        assert item is not None
        try:
            with self._mailbox.lock:
                self._mailbox.add(item, client)
        except Overloaded as error:
            client.answer(FULL + str(error).encode())
        except anyio.ClosedResourceError:
            self._stopped = True
        else:
            client.answer(ADDED)

    def _hang_up(self, client: _Client) -> None:
        self._mailbox.withdraw(client)
        self._selector.unregister(client.link.socket)
        client.item = client.receiver = None
        client.link.close()
