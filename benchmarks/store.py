"""An HTTP store on loopback where each answer takes a while, and two datasets that read it."""

import asyncio
import contextlib
import http.client
import os
import socket
import subprocess
import sys
import threading

import aiohttp
import numpy as np

import aprefetch

ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 4096\r\n\r\n" + bytes(4096)


@contextlib.contextmanager
def running(latency=0.03):
    """Start the store in a process of its own, and give its port."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno()), str(latency)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()


class Remote:
    def __init__(self, port, length):
        self.port, self.length = port, length

    def __len__(self):
        return self.length


class Blocking(Remote):
    """Each thread keeps a connection open."""

    _local = threading.local()

    def __getitem__(self, index):
        connections, key = vars(self._local), (os.getpid(), self.port)
        if key not in connections:
            connections[key] = http.client.HTTPConnection("127.0.0.1", self.port)
        connections[key].request("GET", f"/{index}")
        return np.frombuffer(connections[key].getresponse().read(), np.uint8).copy()


class Async(Remote):
    async def __aenter__(self):
        unlimited = aiohttp.TCPConnector(limit=0)
        self.session = aiohttp.ClientSession(f"http://127.0.0.1:{self.port}", connector=unlimited)

    async def __aexit__(self, *_):
        await self.session.close()

    async def __getitem__(self, index):
        async with self.session.get(f"/{index}") as response:
            return np.frombuffer(await response.read(), np.uint8).copy()


class _Connection(asyncio.Protocol):
    """Does the least that it can, since it shares the cores with the loader."""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data.endswith(b"\r\n\r\n"):
            asyncio.get_running_loop().call_later(float(sys.argv[2]), self.answer)

    def answer(self):
        if not self.transport.is_closing():
            self.transport.write(ANSWER)


async def serve(listener):
    server = await asyncio.get_running_loop().create_server(
        _Connection, sock=listener, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    aprefetch.run(serve(socket.socket(fileno=int(sys.argv[1]))))
