"""How a sender and its channel find each other, and prove that they know the channel's secret.

The sender sends a nonce. The channel answers with a greeting, a nonce and its proof, the sender
with its own proof, and the channel with `WELCOME`. No item or pickle crosses before that.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import sys
import tempfile

SIZE = 32  # of a secret, a nonce and a proof
GREETING, WELCOME = b"aprefetch", b"W"


def proof(secret: bytes, side: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, side + nonce, "sha256")


def listen() -> socket.socket:
    """On Linux the socket has no file to leave behind. Elsewhere its folder keeps others out."""
    listener = socket.socket(socket.AF_UNIX)
    if sys.platform == "linux":
        listener.bind(f"\0aprefetch-{secrets.token_hex(16)}")
    else:
        listener.bind(os.path.join(tempfile.mkdtemp(), "channel"))
    listener.listen(socket.SOMAXCONN)
    return listener


def remove(address: str | bytes) -> None:
    if isinstance(address, str):
        with contextlib.suppress(OSError):
            os.unlink(address)
            os.rmdir(os.path.dirname(address))


def is_this_users(end: socket.socket) -> bool:
    if sys.platform != "linux":
        return True
    _, user, _ = struct.unpack("iII", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
