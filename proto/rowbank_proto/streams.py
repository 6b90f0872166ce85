"""The fast path's messages: one call at a time over a stream socket.

1. The client sends a nonce, and the shard its proof under the offer's key. Only then does the
   client send its authorization, which the shard accepts with an empty reply, or refuses.
2. A request is a head and the message. A reply is the same, or an error's class and text.
3. On the Unix socket a head may name a slot of shared memory in place of either message. A slot is
   a memfd that the client has sealed against shrinking, and sends with the first head that names
   it. The client never reuses one whose call went unanswered. The shard copies each request out of
   its slot before checking it, since the client could still change it.
"""

import hmac
import os
import socket
import struct
import sys
from collections.abc import Sequence

from . import errors
from .framing import Frame, blank_bytes

STEP_CALLS = ("Lookup", "Stage", "Finish")
STREAM_CALLS = (*STEP_CALLS, "Follow")  # A request names one by its place here.
SLOTS = 128  # The shared buffers that one connection may have.
INLINE = 255  # In place of a slot: the bytes follow on the socket.
_SMALL_BYTES = 1 << 16  # These usually arrive whole.
MOST_UNAWAITED_BYTES = 4096  # Of a Finish that a shard keeps ahead of later calls.
NONCE_BYTES, PROOF_BYTES = 16, 32

# The call, the request's slot, the reply's slot, a bit for each of those two whose file comes
# with this head, and the request's size.
REQUEST = struct.Struct("<BBBBI")
# Whether it is an error, its slot, and its size.
REPLY = struct.Struct("<?BxxI")
LENGTH = struct.Struct("<H")  # Of the authorization, in the handshake.

_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
HAS_SHARED_MEMORY = sys.platform == "linux"


def proof(key: bytes, nonce: bytes) -> bytes:
    """Shows that a stream leads to the very process that gave out this key over gRPC."""
    return hmac.digest(key, nonce, "sha256")


def greet(stream: socket.socket, key: bytes, token: str | None) -> None:
    """The token is sent only after the other end has proved to be the shard."""
    send(stream, nonce := os.urandom(NONCE_BYTES))
    if not hmac.compare_digest(receive(stream, PROOF_BYTES), proof(key, nonce)):
        raise ConnectionError("another process answers there")
    authorization = f"Bearer {token}".encode() if token else b""
    send(stream, LENGTH.pack(len(authorization)), authorization)
    receive_reply(stream)


def receive_reply(stream: socket.socket) -> bytes:
    """One that is not in shared memory. Raises the shard's error."""
    refused, _, size = REPLY.unpack(receive(stream, REPLY.size))
    if refused:
        raise decode_error(receive(stream, size))
    return receive(stream, size)


def encode_error(error: Exception) -> bytes:
    """An error travels as its class, a newline and its text."""
    if not isinstance(error, errors.Error):
        error = errors.Error(f"INTERNAL: the call failed inside the server: {error!r}")
    return f"{type(error).__name__}\n{str(error)[:2000]}".encode(errors="replace")


def decode_error(body: Frame) -> errors.Error:
    name, _, text = bytes(body).decode(errors="replace").partition("\n")
    return errors.by_name(name)(text)


def receive(stream: socket.socket, size: int, first: bytes = b"") -> bytes:
    """That many bytes, of which the `first` have been read already."""
    if len(first) < size <= _SMALL_BYTES:
        first += stream.recv(size - len(first))
    if len(first) == size:
        return first
    data, left = blank_bytes(size)
    left[: len(first)] = first
    receive_into(stream, left[len(first) :])
    return data


def receive_into(stream: socket.socket, memory: memoryview) -> memoryview:
    left = memory
    while left:
        if not (count := stream.recv_into(left)):
            raise ConnectionResetError("the connection was closed")
        left = left[count:]
    return memory


def send(stream: socket.socket, head: bytes, body: Frame = b"", files: Sequence[int] = ()) -> None:
    rights = []
    if files:
        rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(files)}i", *files)))
    sent = stream.sendmsg([head, body], rights, _NO_SIGNAL)
    for part in (head, body) if sent < len(head) + len(body) else ():
        if sent < len(part):
            stream.sendall(memoryview(part)[sent:], _NO_SIGNAL)
        sent = max(sent - len(part), 0)


def tune(stream: socket.socket, silent_seconds: int) -> None:
    """Send at once, and give up a TCP peer that has been out of reach for about that long."""
    if stream.family != socket.AF_UNIX:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {"NODELAY": 1, "KEEPIDLE": silent_seconds // 2, "KEEPINTVL": 1}
        for name, value in (options | {"USER_TIMEOUT": 1000 * silent_seconds}).items():
            if hasattr(socket, f"TCP_{name}"):
                stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
