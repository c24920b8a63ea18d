"""The channel's side of its senders. `handshake.py` and `remote.py` have what they say."""

import contextlib
import hmac
import secrets
import selectors
import socket
import threading
import time
from collections import deque
from typing import Any

import anyio

from .._errors import Overloaded
from .._sync import process
from .._sync.threads import Jobs
from .._transport.link import NO_SIGPIPE, Link, Selector, keep_from_forks
from .._transport.receiver import Receiver
from . import handshake
from .handshake import GREETING, SIZE, WELCOME, proof
from .item import Item
from .mailbox import Mailbox
from .remote import ADDED, COMMIT, FAILED, FULL, PROMISED, ChannelSender

_TIME_TO_PROVE, _MOST_STRANGERS = 2.0, 256  # seconds; later connections wait to be accepted


class _Client:
    """The channel's side of one connection. Calling it says that its turn has come."""

    def __init__(self, end: socket.socket, post: "Post") -> None:
        self.end, self.heard, self.nonce = end, b"", secrets.token_bytes(SIZE)
        self.link: Link | None = None  # once it has proved itself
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
            self.end.send(answer[:1024], NO_SIGPIPE)


class Post:
    """The thread that receives for one channel, until that is closed or dropped."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.due: deque[_Client] = deque()
        self._mailbox = mailbox
        self._secret = secrets.token_bytes(SIZE)
        self._listener = handshake.listen()
        self._contact = self._listener.family, self._listener.getsockname(), self._secret
        self._alarm, self._raise_alarm = socket.socketpair()
        self._selector = Selector()
        self._strangers: dict[_Client, float] = {}  # with their deadlines, earliest first
        self._promised: dict[_Client, None] = {}  # any thread may read their commits
        self._promising = threading.RLock()
        self._stopped = self._is_sealed = False
        for end in (self._listener, self._alarm, self._raise_alarm):
            keep_from_forks(end).setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        process.services.add(self)
        Jobs().spawn("channel receiver", self._run)

    def sender(self) -> ChannelSender[Any]:
        return ChannelSender(*self._contact)

    def collect(self) -> None:
        """Add the items whose async puts have returned."""
        with self._promising:
            for client in list(self._promised):
                self._collect(client)

    def seal(self) -> None:
        """Collect for the last time. After a shutdown, a commit has either come or will fail."""
        with self._promising:
            self._is_sealed = True
            for client in self._promised:
                with contextlib.suppress(OSError):
                    client.end.shutdown(socket.SHUT_RD)
            self.collect()

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._raise_alarm.send(b"!", NO_SIGPIPE)

    def abort(self) -> None:
        self._stopped = True
        self.wake()

    def in_forked_child(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        try:
            while not self._stopped:
                self._listen()
        except Exception as error:  # or the consumer would wait for ever
            self.seal()
            self._mailbox.close(error)
        finally:
            self.seal()
            for key in list(self._selector.get_map().values()):
                if key.data is not None:
                    self._hang_up(key.data)
            self._selector.close()
            for end in (self._listener, self._alarm, self._raise_alarm):
                end.close()
            handshake.remove(self._contact[1])
            self.due.clear()

    def _listen(self) -> None:
        selector, strangers = self._selector, self._strangers
        is_listening = self._listener.fileno() in selector.get_map()
        if is_listening and len(strangers) >= _MOST_STRANGERS:
            selector.unregister(self._listener)
        elif not is_listening and len(strangers) < _MOST_STRANGERS:
            selector.register(self._listener, selectors.EVENT_READ)
        for key, _ in selector.select(_TIME_TO_PROVE / 4 if strangers else None):
            if key.fileobj is self._alarm:
                self._alarm.recv(4096)
            elif key.fileobj is self._listener:
                self._accept()
            else:
                self._hear(key.data)
        while self.due:
            self._grant(self.due.popleft())
        for client in [each for each, due in strangers.items() if due < time.monotonic()]:
            self._hang_up(client)

    def _accept(self) -> None:
        try:
            end, _ = self._listener.accept()
        except OSError:  # out of descriptors, say; the sender waits, and the others go on
            return time.sleep(0.01)
        if not handshake.is_this_users(end):
            return end.close()
        keep_from_forks(end).setblocking(False)
        self._strangers[client := _Client(end, self)] = time.monotonic() + _TIME_TO_PROVE
        self._selector.register(end, selectors.EVENT_READ, client)
        return None

    def _hear(self, client: _Client) -> None:
        try:
            if client.link is None:
                return self._hear_proof(client)
            if self._promised:
                self.collect()  # also others', which may be earlier items of the same actor
            for message in () if client in self._promised else self._messages(client):
                self._offer(client, *message)
        except BlockingIOError:
            pass
        except BaseException as error:  # unpickling may raise anything
            if client.link is not None:
                client.answer(FAILED + f"the channel could not take the item: {error!r}".encode())
            self._hang_up(client)
        return None

    def _messages(self, client: _Client) -> list[Any]:
        try:
            return client.link.receive() if client.link else []
        except EOFError:
            self._hang_up(client)
            return []

    def _hear_proof(self, client: _Client) -> None:
        before = len(client.heard)
        client.heard += client.end.recv(SIZE - before % SIZE)
        if len(client.heard) == before:
            raise EOFError
        if len(client.heard) == SIZE:
            client.answer(GREETING + client.nonce + proof(self._secret, b"channel", client.heard))
        elif len(client.heard) == 2 * SIZE:
            expected = proof(self._secret, b"sender", client.nonce)
            if not hmac.compare_digest(client.heard[SIZE:], expected):
                raise EOFError
            del self._strangers[client]
            client.link = Link(client.end)
            client.answer(WELCOME)

    def _offer(self, client: _Client, pid: int, message: Any, commits: bool) -> None:
        client.receiver = client.receiver or Receiver(pid)
        client.item, client.commits = Item.arrived(client.receiver.unpack(message)), commits
        with self._mailbox.lock:
            has_room = self._mailbox.ask(client)
        if has_room:
            self._grant(client)

    def _grant(self, client: _Client) -> None:
        if (item := client.item) is None:
            return
        try:
            with self._promising, self._mailbox.lock:
                if self._is_sealed:
                    return
                if client.commits:
                    client.item = None
                    self._mailbox.add(item, client)
                else:
                    self._mailbox.promise(client)
                    self._promised[client] = None
            client.answer(ADDED if client.commits else PROMISED)
        except Overloaded as error:
            client.item = None
            client.answer(FULL + str(error).encode())
        except anyio.ClosedResourceError:
            self._stopped = True

    def _collect(self, client: _Client) -> None:
        try:
            heard = client.end.recv(len(COMMIT))
        except BlockingIOError:
            return
        except OSError:
            heard = b""
        item, client.item = client.item, None
        if heard == COMMIT and item is not None:
            with self._mailbox.lock:
                self._mailbox.add(item, client)
        else:
            self._mailbox.withdraw(client)
        self._promised.pop(client, None)  # last, since our thread may then go on with this client

    def _hang_up(self, client: _Client) -> None:
        self._strangers.pop(client, None)
        self._mailbox.withdraw(client)
        self._selector.unregister(client.end)
        client.item = client.receiver = client.link = None
        client.end.close()
